"""Guesses a sequence's next tokens, so that one step can check several. Guesses never change the output."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from headrace.engine.config import EngineConfig
from headrace.engine.drafter import HeadDrafter, ModelDrafter
from headrace.engine.runner import Runner
from headrace.engine.scheduler import Scheduler
from headrace.engine.slots import Counts
from headrace.models.decoder import Decoder
from headrace.ops.batch import Batch
from headrace.ops.table import MAX_DRAFTS

# Costs are in rows. Reading one token's weights takes as long as computing this many.
_WEIGHT_ROWS = {"cpu": 4, "cuda": 128}
_FULL = 6  # times those rows, from where a step has no time to spare
_LEAST_GAIN = 1.05
_SUFFIXES = (8, 4, 2)  # lengths to look up; a longer match is the better guide
_GUESS_LENGTH = 2 * MAX_DRAFTS + 1  # it also covers the tokens of the step in flight


class Drafts(NamedTuple):
    """A step's."""

    counts: Counts
    guesses: dict[int, list[int]]  # by slot, from a lookup
    modelled: dict[int, int]  # by slot, how many the draft model or the prediction head writes
    passes: list[Batch]  # of that one


@dataclass(slots=True)
class AcceptanceRate:
    """Of one source's recent guesses."""

    right: float
    wrong: float

    def record(self, num_right: int, num_judged: int) -> None:
        """Only the first wrong one counts."""
        for index in range(min(num_right + 1, num_judged)):
            self.right = 0.95 * self.right + (index < num_right)
            self.wrong = 0.95 * self.wrong + (index == num_right)

    def best(self, step_cost: float, draft_cost: float, most: int, num_unread: int = 0) -> tuple[float, int]:
        """The best speed-up to expect, and the number of drafts for it. Unread tokens are guessed too."""
        rate, best, expected = self.right / (self.right + self.wrong), (_LEAST_GAIN, 0), 1.0
        for count in range(1, most + 1):
            expected += rate ** (num_unread + count)
            best = max(best, (expected * step_cost / (step_cost + count * draft_cost), count))
        return best


@dataclass(slots=True)
class _Stream:
    text: str = ""  # a character for each token, which makes a lookup one call
    guess: list[int] = field(default_factory=list)
    lookup: AcceptanceRate = field(default_factory=lambda: AcceptanceRate(1, 1))
    model: AcceptanceRate = field(default_factory=lambda: AcceptanceRate(6, 1.5))

    def look_up(self, token_ids: list[int]) -> list[int]:
        """What followed the last time that the tokens ended as they do now."""
        added = token_ids[len(self.text) :]
        # A guess is judged even if unused, so a stream that starts to copy is noticed for free.
        verdicts = [guessed == actual for guessed, actual in zip(self.guess, added, strict=False)]
        self.lookup.record([*verdicts, False].index(False), len(verdicts))
        self.text, self.guess = self.text + "".join(map(chr, added)), []
        for length in _SUFFIXES:
            if (found := self.text.rfind(self.text[-length:], 0, -1)) >= 0:
                following = token_ids[found + length : found + length + _GUESS_LENGTH]
                self.guess = (following * _GUESS_LENGTH)[:_GUESS_LENGTH]  # a short one is a loop
                break
        return self.guess


class Speculator:
    def __init__(self, scheduler: Scheduler, runner: Runner, config: EngineConfig) -> None:
        self._scheduler, self._slots, draft_model = scheduler, scheduler.slots, runner.draft_model
        self._weight_rows, self._sparsity = _WEIGHT_ROWS[config.device], runner.model.sparsity
        self._most_rows = _FULL * self._weight_rows
        self._drafter: ModelDrafter | HeadDrafter | None = None
        self._draft_share = 0.0  # a draft pass's cost, over the model's
        if draft_model:
            self._drafter = ModelDrafter(self._slots, draft_model.max_model_len)
            self._draft_share = draft_model.active_bytes / runner.model.active_bytes
        elif config.mtp:
            network = runner.model.network
            assert isinstance(network, Decoder)
            self._drafter, self._draft_share = HeadDrafter(self._slots), network.draft_share
        self._streams: dict[str, _Stream] = {}
        self._last = Drafts(np.zeros(0, np.int64), {}, {}, [])
        self.num_drafted = self.num_accepted = 0

    @property
    def needs_last_step(self) -> bool:
        """A lookup from before a rejected draft wastes a step, which costs more than overlap saves."""
        return 2 * len(self._last.guesses) > len(self._slots.sequences)

    def propose(self, counts: Counts, row_limit: int) -> Drafts:
        """Drafts for the decoding slots where they should pay."""
        slots, drafts, previous = self._slots, Drafts(counts * 0, {}, {}, []), self._last
        self._last, num_rows = drafts, int(counts.sum())
        if not slots.speculative or (spare := min(self._most_rows, row_limit) - num_rows) <= 0:
            return drafts
        starts, wanted = slots.starts, {}
        willing = [at for at, each in slots.speculative.items() if starts[at] >= each.num_prompt_tokens]
        willing = [slot for slot in willing if counts[slot] == slots.gap[slot] == 1]
        # The other rows wait for a draft too, so it is charged for each of them.
        step_cost = self._cost(num_rows)
        draft_cost = self._cost(2 * num_rows) - step_cost
        pass_cost = self._draft_share * (self._weight_rows + num_rows)
        for slot in willing if spare >= len(willing) else ():
            stream, num_unread = (
                self._streams.setdefault(slots.ids[slot], _Stream()),
                slots.num_placeholders[slot],
            )
            guess = stream.look_up(slots.sync(slot).token_ids)[num_unread:]
            most = min(spare // len(willing), slots.num_to_compute[slot] - starts[slot] - 1, MAX_DRAFTS)
            gain, count = stream.lookup.best(step_cost, draft_cost, min(most, len(guess)), num_unread)
            if self._drafter:
                model_gain, model_count = stream.model.best(step_cost, draft_cost + pass_cost, most)
                if model_gain > gain and self._drafter.takes(slot, model_count):
                    wanted[slot], count = self._scheduler.reserve_drafts(slot, model_count), 0
            if count := count and self._scheduler.reserve_drafts(slot, count):
                drafts.guesses[slot], drafts.counts[slot] = guess[:count], count
        if self._drafter:
            passes, modelled = self._drafter.plan({at: n for at, n in wanted.items() if n}, previous.modelled)
            drafts.counts[list(modelled)] = list(modelled.values())
            self._last = drafts._replace(modelled=modelled, passes=passes)
        self.num_drafted += int(drafts.counts.sum())
        return self._last

    def observe(self, drafts: Drafts, num_new_tokens: Counts) -> None:
        for slot in (*drafts.guesses, *drafts.modelled):
            if num_new_tokens[slot]:
                self.num_accepted += (num_right := int(num_new_tokens[slot]) - 1)
                if slot in drafts.modelled:
                    self._streams[self._slots.ids[slot]].model.record(num_right, drafts.modelled[slot])

    def _cost(self, num_rows: int) -> float:
        return self._weight_rows * self._sparsity.weights_read(num_rows) + num_rows

    def forget(self, sequence_id: str) -> None:
        self._streams.pop(sequence_id, None)
