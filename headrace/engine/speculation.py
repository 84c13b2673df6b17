"""Guesses a sequence's next tokens, so that one step can check several. Guesses never change the output."""

from dataclasses import dataclass, field

from headrace.engine.drafter import Drafter
from headrace.engine.runner import EngineConfig, Runner
from headrace.engine.scheduler import Chunk, Scheduler
from headrace.engine.sequence import Sequence

# Costs are in rows. Reading the weights takes as long as computing this many.
_WEIGHT_ROWS = {"cpu": 4, "cuda": 128}
_FULL = 6  # times those rows, from where a step has no time to spare
_MOST_DRAFTS = 15
_LEAST_GAIN = 1.05
_SUFFIXES = (8, 4, 2)  # lengths to look up; a longer match is the better guide


@dataclass(slots=True)
class Record:
    """How often one source's guesses have been right lately."""

    right: float
    wrong: float
    guess: list[int] = field(default_factory=list)  # the last, which awaits its verdict

    def judge(self, actual: list[int]) -> None:
        for guessed, token_id in zip(self.guess, actual, strict=False):
            self.right = 0.95 * self.right + (guessed == token_id)
            self.wrong = 0.95 * self.wrong + (guessed != token_id)
            if guessed != token_id:
                break
        self.guess = []

    def plan(self, step_cost: float, draft_cost: float, most: int) -> tuple[float, int]:
        """The best speed-up to expect, and the number of drafts that gives it."""
        rate, best, expected = self.right / (self.right + self.wrong), (_LEAST_GAIN, 0), 1.0
        for count in range(1, most + 1):
            expected += rate**count
            best = max(best, (expected * step_cost / (step_cost + count * draft_cost), count))
        return best


@dataclass(slots=True)
class _Stream:
    text: str = ""  # a character for each token, which makes a lookup one call
    lookup: Record = field(default_factory=lambda: Record(1, 1))
    model: Record = field(default_factory=lambda: Record(6, 1.5))

    def look_up(self, token_ids: list[int]) -> list[int]:
        """What followed the last time that the tokens ended as they do now."""
        added = token_ids[len(self.text) :]
        self.lookup.judge(added)
        self.model.judge(added)
        self.text += "".join(map(chr, added))
        for length in _SUFFIXES:
            if (found := self.text.rfind(self.text[-length:], 0, -1)) >= 0:
                following = token_ids[found + length : found + length + _MOST_DRAFTS]
                # It is judged even if unused, so a stream that starts to copy is noticed for free.
                self.lookup.guess = (following * _MOST_DRAFTS)[:_MOST_DRAFTS]  # a short one is a loop
                break
        return self.lookup.guess


class Speculator:
    def __init__(
        self, scheduler: Scheduler, runner: Runner, config: EngineConfig, drafter: Drafter | None
    ) -> None:
        self._scheduler, self._drafter, self._vocab_size = scheduler, drafter, runner.info.vocab_size
        self._weight_rows = _WEIGHT_ROWS[config.device]
        self._most_rows = min(_FULL * self._weight_rows, config.max_num_batched_tokens)
        self._draft_share = drafter.runner.weight_bytes / runner.weight_bytes if drafter else 0.0
        self._streams: dict[str, _Stream] = {}
        self.num_drafted = self.num_accepted = 0

    def propose(self, chunks: list[Chunk]) -> None:
        """Sets the drafts of the sequences for which they should pay."""
        willing = [each for each, _, _ in chunks if each.speculative and each.gap == 1 and each.num_generated]
        num_rows = sum(end - start for _, start, end in chunks) if willing else self._most_rows
        if num_rows + len(willing) > self._most_rows or not willing:
            return
        # The other rows wait for a draft too, so it is charged for each of them.
        step_cost, spare = self._weight_rows + num_rows, (self._most_rows - num_rows) // len(willing)
        wanted: dict[Sequence, int] = {}
        for sequence in willing:
            stream = self._streams.setdefault(sequence.id, _Stream())
            guess = stream.look_up(sequence.token_ids)
            most = min(spare, sequence.max_tokens - sequence.num_generated - 1, _MOST_DRAFTS)
            gain, count = stream.lookup.plan(step_cost, num_rows, min(most, len(guess)))
            sequence.drafts = guess[:count]
            if self._drafter:
                model_gain, count = stream.model.plan(
                    step_cost, num_rows + self._draft_share * step_cost, most
                )
                if model_gain > gain and self._drafter.takes(sequence, count):
                    wanted[sequence] = count
        if self._drafter and wanted:
            for sequence, guess in self._drafter.draft(wanted, self._vocab_size).items():
                sequence.drafts = self._streams[sequence.id].model.guess = guess
        for sequence in willing:
            sequence.drafts = sequence.drafts[: self._scheduler.make_room(sequence, len(sequence.drafts))]
            self.num_drafted += len(sequence.drafts)

    def forget(self, sequence: Sequence) -> None:
        if self._streams.pop(sequence.id, None) and self._drafter:
            self._drafter.forget(sequence)
