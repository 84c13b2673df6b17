"""One step: from its plan to the runner's input, and from its results to the slots' new tokens.

A row is one token of the step's batch: a prompt token, a decode token or a draft.
"""

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from headrace.engine import sampler
from headrace.engine.images import with_images
from headrace.engine.masks import token_masks
from headrace.engine.output import StepOutput
from headrace.engine.readout import PromptEmbedding
from headrace.engine.runner import Runner, StepInput, Writes
from headrace.engine.slots import Counts, Plan, Slots
from headrace.engine.speculation import Drafts
from headrace.ops.batch import INVALID_LOGITS, NO_TOKEN, Batch, Ints
from headrace.ops.table import MAX_DRAFTS
from headrace.protocol.errors import StreamError


class Step:
    wait: Callable[[], list[np.ndarray]]  # blocks until the results are in; set by `sample`

    def __init__(self, slots: Slots, plan: Plan, drafts: Drafts) -> None:
        self.plan, self.drafts, self._slots, self.began = plan, drafts, slots, time.perf_counter()
        self._pooled = [slot for slot, each in slots.readouts.items() if isinstance(each, PromptEmbedding)]
        num_logits = plan.runs["num_outputs"].astype(np.int64)
        if self._pooled:  # embedding requests take a pass of their own, for hidden states
            num_logits[self._pooled] = 0
        self._logits_ends = num_logits.cumsum()  # where each slot's rows of the logits end

    @property
    def is_live(self) -> NDArray[np.bool_]:
        """For each slot, whether it has rows in this step and still holds the same sequence."""
        return self.plan.has_rows & np.equal(self.plan.serials, self._slots.serial)

    def launch(self, runner: Runner, admitted: dict[int, sampler.SlotContent], new_blocks: Writes) -> None:
        """Queues the forward pass."""
        guesses = self.drafts.guesses
        indices = [slot * MAX_DRAFTS + ahead for slot, ids in guesses.items() for ahead in range(len(ids))]
        guessed = [token_id for ids in guesses.values() for token_id in ids]
        wants_logits, pooled = self.plan.has_rows.copy(), None
        if self._pooled:
            wants_logits[self._pooled] = False
            pooled = self._batch(self.plan.has_rows & ~wants_logits)
        batch = self._batch(wants_logits)
        runner.launch(StepInput(admitted, new_blocks, (indices, guessed), self.drafts.passes, batch, pooled))

    def sample(self, runner: Runner) -> None:
        """Queues the sampling. Call it after the previous step's tokens are in, which grammar masks need."""
        slots, masks = self._slots, None
        if slots.constraints or slots.too_short:
            num_sampled = self.plan.num_sampled * self.is_live
            masks = token_masks(slots, num_sampled, self._logits_ends, self.drafts.guesses)
        self.wait = runner.sample(masks, sampler.num_top(slots, runner.info.vocab_size))

    def take_readouts(self, output: StepOutput, results: Ints, *hidden: np.ndarray) -> None:
        """Passes results to the sequences that want their prompt's logprobs or its embedding."""
        slots, is_live, num_outputs = self._slots, self.is_live, self.plan.runs["num_outputs"]
        hidden_ends = num_outputs.cumsum() - self._logits_ends
        for slot, readout in [each for each in slots.readouts.items() if is_live[each[0]]]:
            rows, ends = (hidden[0], hidden_ends) if slot in self._pooled else (results, self._logits_ends)
            readout.read(rows[ends[slot] - num_outputs[slot] : ends[slot]], self.plan.ends[slot])
            if readout.is_done:
                readout.report(slots.ids[slot], output)
                slots.sequences[slot].readout = None
                del slots.readouts[slot]
                if slot in self._pooled:
                    output.finished[slots.ids[slot]] = None

    def take_tokens(self, output: StepOutput, results: Ints) -> Counts:
        """Replaces the placeholders with the sampled tokens. Returns how many each slot got."""
        slots, num_sampled = self._slots, np.where(self.is_live, self.plan.num_sampled, 0)
        # For each sampled row: its slot, and how many of that slot's come before it.
        row_slots = np.arange(len(num_sampled)).repeat(num_sampled)
        ahead = np.arange(len(row_slots)) - (num_sampled.cumsum() - num_sampled)[row_slots]
        results = results[(self._logits_ends - num_sampled)[row_slots] + ahead]
        token_ids = results[:, 0]
        may_end = slots.is_end[row_slots, token_ids] | (token_ids == INVALID_LOGITS)
        if slots.constraints:
            may_end |= np.isin(row_slots, list(slots.constraints))
        is_kept = token_ids != NO_TOKEN  # a row after a rejected draft has none
        for row in may_end.nonzero()[0].tolist():
            if is_kept[row] and self._ends_its_sequence(output, row_slots[row], int(token_ids[row])):
                # Keep an end token, but not one that failed. Drop the slot's later rows.
                is_kept[row] = output.finished[slots.ids[row_slots[row]]] is None
                is_kept[row + 1 :] &= row_slots[row + 1 :] != row_slots[row]
        row_slots, output.results = row_slots[is_kept], results[is_kept]
        output.sequence_ids = slots.ids[row_slots].tolist()
        slots.tokens[row_slots, slots.num_tokens[row_slots] + ahead[is_kept]] = output.results[:, 0]
        num_new = np.bincount(row_slots, minlength=len(num_sampled))
        slots.num_tokens += num_new
        slots.num_placeholders -= num_sampled
        return num_new

    def _ends_its_sequence(self, output: StepOutput, slot: int, token_id: int) -> bool:
        """Advances the slot's grammar by a token. If that ends the sequence, notes it in `output`."""
        sequence = self._slots.sequences[slot]
        error = sequence.constraint.advance(token_id) if sequence.constraint else None
        if token_id == INVALID_LOGITS and not error:
            error = StreamError("The model's logits were not numbers.", code="invalid_logits")
        if ends := error is not None or token_id in sequence.end_token_ids:
            output.finished[sequence.id] = error
        return ends

    def _batch(self, is_member: NDArray[np.bool_]) -> Batch | None:
        runs = self.plan.runs.compress(is_member)
        if not len(runs):
            return None
        batch = Batch(runs, int(self.plan.ends[is_member].max()))
        return with_images(batch, self._slots, self.plan.ends) if self._slots.with_images else batch
