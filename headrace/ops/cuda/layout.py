"""Builds the rows of a pass from the slot table, on the device: the host may not know a slot's length yet."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.runs import (
    COUNT,
    FIRST_UNWRITTEN,
    NUM_OUTPUTS,
    OFFSET,
    RUN_WIDTH,
    SLOT,
    STATE_WIDTH,
    find_run,
    span,
    sum_before,
)
from headrace.ops.table import ADAPTER, MAX_DRAFTS, ROTARY_SHIFT, SlotTable
from headrace.protocol.blocks import BLOCK_SIZE

_BLOCK = tl.constexpr(BLOCK_SIZE)
_MAX_DRAFTS = tl.constexpr(MAX_DRAFTS)
_ROTARY_SHIFT = tl.constexpr(ROTARY_SHIFT)
_ADAPTER = tl.constexpr(ADAPTER)


class Runs(NamedTuple):
    """An entry for each run, then entries with a count of 0 up to a power of two."""

    slots: Tensor
    first_rows: Tensor
    counts: Tensor
    starts: Tensor  # the first row's position
    lengths: Tensor  # of the slot's tokens. Rows from there on are drafts
    first_unwritten: Tensor


class Layout(NamedTuple):
    """Padding follows the live rows. It is token 0 at position 0, and stores nothing."""

    runs: Runs
    num_live: Tensor  # [1]
    batch_rows: Tensor  # each row's number among all the rows of the batch
    token_ids: Tensor
    positions: Tensor
    rotary_positions: Tensor
    adapters: Tensor
    places: Tensor  # [group, row]: where it is stored in that group's caches, or -1
    previous_places: Tensor  # the same for the position before it


def lay_out(runs: Tensor, table: SlotTable, num_rows: int, only_outputs: bool = False) -> Layout:
    """Of the batch's rows, or of its output rows alone. `num_rows` includes the padding."""
    num_groups, _, blocks_width = table.blocks.shape
    aligned = triton.cdiv(num_rows, 4) * 4  # Triton compiles anew for a pointer that is not a multiple of 16
    layout = Layout(
        Runs(*(runs.new_empty(len(runs)) for _ in Runs._fields)),
        runs.new_empty(1),
        *(runs.new_empty(num_rows) for _ in range(5)),
        *(runs.new_empty(num_groups, aligned)[:, :num_rows] for _ in range(2)),
    )
    _lay_out[(triton.cdiv(num_rows, span(runs)),)](
        *(runs, table.states, table.tokens, table.drafts, table.blocks, *layout.runs, *layout[1:]),
        *(num_rows, aligned, table.tokens.shape[1], blocks_width, len(table.states)),
        COUNTED=NUM_OUTPUTS.value if only_outputs else COUNT.value,
        GROUPS=num_groups,
        RUNS=len(runs),
        SPAN=span(runs),
    )
    return layout


@triton.jit(do_not_specialize=["num_rows", "places_width", "tokens_width", "blocks_width", "num_slots"])
def _lay_out(
    runs: tl.tensor,
    states: tl.tensor,
    tokens: tl.tensor,
    drafts: tl.tensor,
    blocks: tl.tensor,
    run_slots: tl.tensor,
    run_first_rows: tl.tensor,
    run_counts: tl.tensor,
    run_starts: tl.tensor,
    run_lengths: tl.tensor,
    run_first_unwritten: tl.tensor,
    num_live: tl.tensor,
    batch_rows: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    rotary_positions: tl.tensor,
    adapters: tl.tensor,
    places: tl.tensor,
    previous_places: tl.tensor,
    num_rows: tl.tensor,
    places_width: tl.tensor,
    tokens_width: tl.tensor,
    blocks_width: tl.tensor,
    num_slots: tl.tensor,
    COUNTED: tl.constexpr,  # the field that says how many of a run's last rows are laid out
    GROUPS: tl.constexpr,
    RUNS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    every = tl.arange(0, RUNS)
    every_run = runs + every * RUN_WIDTH
    batch_counts, counts = tl.load(every_run + COUNT), tl.load(every_run + COUNTED)
    if tl.program_id(0) == 0:
        slots = tl.load(every_run + SLOT)
        lengths = tl.load(states + slots * STATE_WIDTH)
        tl.store(run_slots + every, slots)
        tl.store(run_first_rows + every, tl.cumsum(counts, 0) - counts)
        tl.store(run_counts + every, counts)
        tl.store(run_starts + every, lengths + tl.load(every_run + OFFSET) + batch_counts - counts)
        tl.store(run_lengths + every, lengths)
        tl.store(run_first_unwritten + every, tl.load(every_run + FIRST_UNWRITTEN))
        tl.store(num_live, tl.sum(counts))

    row = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    exists = row < num_rows
    number, index, is_live = find_run(counts, row)
    run = runs + number * RUN_WIDTH
    index += tl.load(run + COUNT) - tl.load(run + COUNTED)
    tl.store(batch_rows + row, tl.where(is_live, sum_before(batch_counts, number) + index, 0), exists)

    slot = tl.load(run + SLOT).to(tl.int64)
    state = states + slot * STATE_WIDTH
    ahead = tl.load(run + OFFSET) + index  # of the slot's length
    position = tl.where(is_live, tl.load(state) + ahead, 0)
    known = tl.load(tokens + slot * tokens_width + position, is_live & (ahead < 0), 0)
    drafted = tl.load(drafts + slot * _MAX_DRAFTS + ahead, is_live & (ahead >= 0), 0)
    tl.store(token_ids + row, tl.where(ahead < 0, known, drafted), exists)
    tl.store(positions + row, position, exists)
    tl.store(rotary_positions + row, position + tl.load(state + _ROTARY_SHIFT, is_live, 0), exists)
    tl.store(adapters + row, tl.load(state + _ADAPTER, is_live, 0), exists)

    is_stored = is_live & (position >= tl.load(run + FIRST_UNWRITTEN))
    for group in tl.static_range(GROUPS):
        block_table, at = blocks + (group * num_slots + slot) * blocks_width, group * places_width + row
        tl.store(places + at, _place(block_table, position, is_stored), exists)
        tl.store(previous_places + at, _place(block_table, position - 1, position > 0), exists)


@triton.jit
def _place(block_table: tl.tensor, position: tl.tensor, exists: tl.tensor) -> tl.tensor:
    block = tl.load(block_table + position // _BLOCK, exists, 0)
    return tl.where(exists, block * _BLOCK + position % _BLOCK, -1)
