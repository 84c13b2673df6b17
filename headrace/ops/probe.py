"""Runs a pass on given tokens and blocks, without an engine: for checks at start, and for measurements."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from headrace.ops.batch import RUN, Batch
from headrace.ops.interface import Forward
from headrace.ops.table import NO_SNAPSHOT, STATE, SlotTable


class Chunk(NamedTuple):
    token_ids: Sequence[int]
    start: int
    blocks: Sequence[int]
    num_outputs: int = 1
    first_unwritten: int = 0
    rotary_shift: int = 0
    adapter: int = 0


def load(table: SlotTable, chunks: Sequence[Chunk]) -> Batch:
    """Puts each chunk in a slot of its own, which samples greedily."""
    write, runs = table.device.write, np.zeros(len(chunks), RUN)
    for slot, chunk in enumerate(chunks):
        token_ids, start, blocks, num_outputs, first_unwritten, rotary_shift, adapter = chunk
        state = np.zeros(1, STATE)
        state["length"], state["repetition_penalty"] = start + len(token_ids), 1
        state["rotary_shift"], state["adapter"] = rotary_shift, adapter
        write(table.states[slot], state.view(np.int32))
        write(table.tokens[slot, start:], np.array(token_ids, np.int32))
        entries = np.array(blocks[: table.blocks.shape[2]], np.int32)
        for group, tables in zip(table.groups, table.blocks, strict=True):
            write(tables[slot], np.full_like(entries, NO_SNAPSHOT) if group.is_recurrent else entries)
        runs[slot] = slot, -len(token_ids), len(token_ids), num_outputs, first_unwritten
    return Batch(runs, max(each.start + len(each.token_ids) for each in chunks))


def run(forward: Forward, table: SlotTable, chunks: Sequence[Chunk]) -> Tensor:
    """The output rows, in float32, once the device has them."""
    rows = forward(load(table, chunks))
    table.device.synchronize()
    return rows.float().clone()
