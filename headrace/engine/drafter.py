"""Plans the passes of a smaller model or a prediction head, which write their guesses into the slot table.

They sample with the sequence's own noise and penalties, so that they mostly agree with the model.
"""

from dataclasses import dataclass

import numpy as np

from headrace.engine.slots import Slots
from headrace.ops.batch import RUN, Batch

DRAFT_ROWS = 128  # of one pass

Run = tuple[int, int, int, int, int]  # the fields of RUN


@dataclass(slots=True)
class _Progress:
    serial: int
    num_computed: int = 0  # at least so many positions are in the draft model's cache


class ModelDrafter:
    def __init__(self, slots: Slots, max_model_len: int) -> None:
        self._slots, self._max_model_len = slots, max_model_len
        self._progress: dict[int, _Progress] = {}  # by slot

    def takes(self, slot: int, count: int) -> bool:
        """A long prompt is worth reading only for an output that has proved long."""
        sequence, length = self._slots.sequences[slot], self._slots.starts[slot] + 1
        if sequence.images or sequence.constraint or length + count > self._max_model_len:
            return False  # a grammar's masks would need the drafts on the host
        if sequence.rotary_shift:  # it is for the served model's rotary tables
            return False
        return bool(2 * sequence.num_prompt_tokens <= DRAFT_ROWS + length)

    def plan(self, wanted: dict[int, int], previous: dict[int, int]) -> tuple[list[Batch], dict[int, int]]:
        """The passes, and how many drafts each slot gets. `previous` is what the last step got."""
        starts, room = self._slots.starts, DRAFT_ROWS
        first_pass, granted = [], {}
        for slot, count in wanted.items():
            progress = self._progress.get(slot)
            if not progress or progress.serial != self._slots.serial[slot]:
                progress = self._progress[slot] = _Progress(self._slots.serial[slot])
            # The device counts from the slot's true length, which rejected drafts make shorter than ours.
            doubt = max(self._slots.num_placeholders[slot] - 1, 0)
            is_following = slot in previous and progress.num_computed > 0
            behind = 1 if is_following else starts[slot] - progress.num_computed
            if (rows := min(behind + 1, room)) and starts[slot] - behind >= doubt:
                room -= rows
                first_pass.append((slot, -1 - behind, rows, rows > behind, 0))
                progress.num_computed = starts[slot] - behind + rows - doubt
                if rows > behind:
                    granted[slot] = count
        passes = [first_pass] if first_pass else []
        return _batches(self._slots, passes + _following_passes(granted), wanted), granted


class HeadDrafter:
    """The model's own pass fills a prediction head's cache, so it is never behind."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots

    def takes(self, slot: int, count: int) -> bool:
        return not self._slots.sequences[slot].constraint

    def plan(self, wanted: dict[int, int], previous: dict[int, int]) -> tuple[list[Batch], dict[int, int]]:
        first_pass = [(slot, -1, 1, 1, int(self._slots.first_unwritten[slot])) for slot in wanted]
        passes = [first_pass, *_following_passes(wanted)] if wanted else []
        return _batches(self._slots, passes, wanted), wanted


def _following_passes(counts: dict[int, int]) -> list[list[Run]]:
    """Each takes the draft that the pass before it wrote."""
    return [
        [(slot, ahead, 1, 1, 0) for slot, count in counts.items() if count > ahead + 1]
        for ahead in range(max(counts.values(), default=0) - 1)
    ]


def _batches(slots: Slots, passes: list[list[Run]], counts: dict[int, int]) -> list[Batch]:
    starts = slots.starts
    longest = max((starts[slot] + count for slot, count in counts.items()), default=0)
    return [Batch(np.array(runs, RUN), int(longest)) for runs in passes]
