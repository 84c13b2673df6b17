"""The running sequences' state on the host, as arrays with an entry for each slot.

A slot is one of the `max_num_seqs` positions in the running batch. A free slot's numbers are zeros.
`ops/table.py` has the device's side.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.engine.constraint import Constraint
from headrace.engine.readout import Readout
from headrace.engine.sequence import Sequence
from headrace.ops.batch import RUN

Counts = NDArray[np.int64]  # an entry for each slot


class Plan(NamedTuple):
    """What each slot does in one step."""

    serials: Counts  # `Slots.serial` when the step was planned
    has_rows: NDArray[np.bool_]
    runs: NDArray[np.void]  # each slot's rows, as a RUN of ops/batch.py
    ends: Counts  # the position after its last row, if every draft before is accepted
    num_sampled: Counts  # its last rows, which give a token each: one, and one for each draft


class Slots:
    def __init__(self, size: int, max_model_len: int, vocab_size: int) -> None:
        self.sequences: dict[int, Sequence] = {}  # by slot
        self.by_weights: dict[str, set[int]] = {}  # the occupied slots, by version of the weights
        # By slot, for the few sequences that need more than the arrays:
        self.constraints: dict[int, Constraint] = {}
        self.too_short: dict[int, Sequence] = {}  # they have yet to reach their `min_tokens`
        self.readouts: dict[int, Readout] = {}
        self.num_logprobs: dict[int, int] = {}
        self.speculative: dict[int, Sequence] = {}
        self.with_images: dict[int, Sequence] = {}
        self.ids = np.empty(size, object)
        self.tokens = np.zeros((size, max_model_len + 1), np.int32)
        self.is_end = np.zeros((size, vocab_size), bool)  # by slot and token id
        self._numbers = np.zeros((10, size), np.int64)
        (
            self.serial,  # rises with each admission, so a step's result never reaches a later occupant
            self.priority,
            self.num_first_tokens,  # the sequence's length when it was admitted
            self.num_tokens,  # the prompt, and the output that has been read back from the device
            self.num_placeholders,  # tokens that steps in flight will sample
            self.gap,  # tokens and placeholders that no step has taken as input yet: 1 to decode
            self.num_to_compute,  # positions, if it runs to `max_tokens` or the end of its short context
            self.max_tokens,
            self.first_output,  # the first position whose logits or hidden state are wanted
            self.first_unwritten,  # earlier positions are in blocks from the cache, which are read-only
        ) = self._numbers
        self._free, self._num_admitted = list(reversed(range(size))), 0

    @property
    def next_free(self) -> int | None:
        return self._free[-1] if self._free else None

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def starts(self) -> Counts:
        """For each slot, the first position that no step has taken as input."""
        return self.num_tokens + self.num_placeholders - self.gap

    def occupy(self, sequence: Sequence, num_cached: int) -> None:
        """Puts a sequence into the next free slot. Its first `num_cached` tokens are in the cache."""
        slot = sequence.slot = self._free.pop()
        length, readout = len(sequence.token_ids), sequence.readout
        self.sequences[slot], self.ids[slot] = sequence, sequence.id
        self.by_weights.setdefault(sequence.weights, set()).add(slot)
        self.tokens[slot, :length] = sequence.token_ids
        self.is_end[slot, self._end_ids(sequence)] = True
        self._num_admitted += 1
        self.serial[slot] = self._num_admitted
        self.priority[slot], self.max_tokens[slot] = sequence.priority, sequence.max_tokens
        self.num_first_tokens[slot] = self.num_tokens[slot] = length
        self.first_unwritten[slot] = num_cached
        self.gap[slot] = max(length - num_cached, 1)  # a cached last token is computed again, for its logits
        self.num_to_compute[slot] = sequence.num_to_compute
        self.first_output[slot] = readout.start if readout else length - 1
        if sequence.constraint:
            self.constraints[slot] = sequence.constraint
        if length < sequence.min_length:
            self.too_short[slot] = sequence
        if readout:
            self.readouts[slot] = readout
        if sequence.sampling.logprobs is not None:
            self.num_logprobs[slot] = sequence.sampling.logprobs
        if sequence.speculative:
            self.speculative[slot] = sequence
        if sequence.embedded:
            self.with_images[slot] = sequence

    def vacate(self, slot: int) -> None:
        sequence = self.sync(slot)
        self.is_end[slot, self._end_ids(sequence)] = False
        self._numbers[:, slot], sequence.slot = 0, None
        del self.sequences[slot]
        self.by_weights[sequence.weights].remove(slot)
        if not self.by_weights[sequence.weights]:
            del self.by_weights[sequence.weights]
        for by_slot in (
            self.constraints,
            self.too_short,
            self.readouts,
            self.num_logprobs,
            self.speculative,
            self.with_images,
        ):
            by_slot.pop(slot, None)
        self._free.append(slot)

    def sync(self, slot: int) -> Sequence:
        """Appends the tokens that have been read back to the slot's sequence, and returns that."""
        sequence = self.sequences[slot]
        sequence.token_ids += self.tokens[slot, len(sequence.token_ids) : self.num_tokens.item(slot)].tolist()
        return sequence

    def advance(self, counts: Counts, num_drafts: Counts) -> Plan:
        """Takes `counts` tokens of each gap for a step, and adds placeholders for what it will sample."""
        num_rows, runs = counts + num_drafts, np.empty(len(counts), RUN)
        ends = self.starts + num_rows
        runs["slot"] = np.arange(len(counts))
        runs["offset"] = -self.gap
        runs["count"] = num_rows
        runs["num_outputs"] = np.minimum(np.maximum(ends - self.first_output, 0), num_rows)
        runs["first_unwritten"] = self.first_unwritten
        # A slot samples a token when the step closes its gap. That token is then its next gap.
        gives_a_token = ((counts == self.gap) & (self.max_tokens > 0)).astype(np.int64)
        num_sampled = gives_a_token + num_drafts
        self.gap += gives_a_token - counts
        self.num_placeholders += num_sampled
        return Plan(self.serial.copy(), num_rows > 0, runs, ends, num_sampled)

    def _end_ids(self, sequence: Sequence) -> list[int]:
        return [each for each in sequence.end_token_ids if 0 <= each < self.is_end.shape[1]]
