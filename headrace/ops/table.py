"""The slot table: what the device knows of each running sequence. The host sends only what changes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from headrace.protocol.blocks import BLOCK_SIZE

if TYPE_CHECKING:
    from headrace.ops.interface import Device

MAX_DRAFTS = 15
IN_PROMPT, PER_OUTPUT = (
    1,
    2,
)  # what `counts` holds for a token: once if it is in the prompt, and for each output

# A row of `SlotTable.states`. csrc/interface.h mirrors it.
STATE = np.dtype(
    [
        ("length", np.int32),  # of its tokens. The sampler advances it, so the host may not know it yet
        ("top_k", np.int32),  # 0 for no limit
        ("temperature", np.float32),  # 0 for greedy
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("repetition_penalty", np.float32),
        ("has_bias", np.int32),
        ("wants_logprobs", np.int32),
        ("seed", np.uint64),  # after `sampling.mix`
        ("presence_penalty", np.float64),
        ("frequency_penalty", np.float64),
        ("rotary_shift", np.int32),  # added to a position, it gives the row of the rotary tables
        ("adapter", np.int32),  # its row of `SlotTable.adapters`, counted from 1; 0 for none
    ]
)
ROTARY_SHIFT, ADAPTER = 14, 15  # those fields' columns in `SlotTable.states`


class Retention(NamedTuple):
    """What a layer keeps of the past. The layers with the same form a group, which has one block table.

    Entry i of a table is the block with the positions from `BLOCK_SIZE * i` on. Under a window, an entry that
    no row of a step can see may be any block of the group.

    A recurrent layer has a running state for each slot. Its entry i is `NO_SNAPSHOT`, or a block that takes
    the state after position `BLOCK_SIZE * (i + 1) - 1` whenever a row has that position. A run that starts
    at `first_unwritten` begins from the snapshot before it, or from nothing at position 0. Any other goes on
    from its slot's last run, less that run's rejected drafts.
    """

    window: int = 0  # how many positions a row reads, its own included; 0 for all
    is_recurrent: bool = False


FULL, RECURRENT = Retention(), Retention(is_recurrent=True)
NO_SNAPSHOT = -1


class SlotTable:
    """Every tensor is int32, and stays at its address. All but `adapters` have a row for each slot."""

    def __init__(
        self,
        device: "Device",
        num_slots: int,
        max_model_len: int,
        vocab_size: int,
        groups: Sequence[Retention] = (FULL,),
        adapters_shape: tuple[int, int] = (1, 1),
    ) -> None:
        self.device, self.groups = device, list(groups)
        self.states = device.zeros(num_slots, STATE.itemsize // 4)
        self.tokens = device.zeros(num_slots, max_model_len + 1)
        self.drafts = device.zeros(num_slots, MAX_DRAFTS)  # guesses at the tokens from `length` on
        self.blocks = device.zeros(len(groups), num_slots, -(-max_model_len // BLOCK_SIZE))
        self.counts = device.zeros(num_slots, vocab_size)  # valid where a slot has a penalty
        self.biases = device.zeros(num_slots, vocab_size)  # float32's bits; valid where a slot `has_bias`
        self.adapters = device.zeros(*adapters_shape)  # a row for each that is resident, as in `lora.py`
