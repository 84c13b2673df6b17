"""A delta net's cache, and what a pass reads from it and writes to it. All layers of a pass share one plan.

A slot has one state, which has taken no draft: it is the state before the position `committed[slot]`. A ring
keeps the slot's latest inputs. A run that starts beyond that position first replays the accepted drafts from
the ring, so rejected ones need no undoing. A step is a replayed position or a row of the pass, and padding
rows are the last steps.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.layout import Runs
from headrace.ops.cuda.runs import find_run, span
from headrace.ops.paged import as_plane
from headrace.ops.parts import DeltaNet
from headrace.ops.table import MAX_DRAFTS, NO_SNAPSHOT, SlotTable
from headrace.protocol.blocks import BLOCK_SIZE

# The fields of a walk, which is the steps of one run. The steps take the positions from BASE to END, and the
# run's own rows those from START. SOURCE is the entry of `StateCache.states` to begin from, or -1 for
# zeros. The slot keeps the state before the position COMMIT.
WALK_SLOT, SOURCE, FIRST_STEP, FIRST_ROW, BASE, START, COMMIT, END, WALK_WIDTH = map(tl.constexpr, range(9))
# The fields of a tap, which is one input of a step's convolution; the last is the step's own. It is ROW of
# the pass, or READ of `StateCache.inputs`, or else zeros. It is copied to WRITE there. Any may be -1.
ROW, READ, WRITE, TAP_WIDTH = map(tl.constexpr, range(4))
_BLOCK, _MAX_DRAFTS, _NO_SNAPSHOT = map(tl.constexpr, (BLOCK_SIZE, MAX_DRAFTS, NO_SNAPSHOT))


class StateCache(NamedTuple):
    states: Tensor  # float32: one for each slot, then one for each snapshot
    inputs: Tensor  # rows of [channels | b | a]: each slot's ring, then `width - 1` for each snapshot
    committed: Tensor  # by slot. Layers advance together, so only that of a pass's first layer is kept up
    group: int


class Plan(NamedTuple):
    walks: Tensor  # [runs, WALK_WIDTH]
    taps: Tensor  # [room for steps, width, TAP_WIDTH]
    ring_rows: Tensor  # by step: the row of `StateCache.inputs` that is to keep its own input, or -1
    num_steps: Tensor
    blocks: Tensor  # [slot, block]: the snapshots


def block_bytes(net: DeltaNet, dtype: torch.dtype) -> int:
    return 4 * _state_size(net) + (net.width - 1) * _input_size(net) * dtype.itemsize


def slot_bytes(net: DeltaNet, dtype: torch.dtype) -> int:
    return block_bytes(net, dtype) + MAX_DRAFTS * _input_size(net) * dtype.itemsize + 4


def allocate(net: DeltaNet, num_blocks: int, table: SlotTable, dtype: torch.dtype) -> StateCache:
    num_slots, device = len(table.states), table.states.device
    num_inputs = num_slots * (MAX_DRAFTS + net.width - 1) + num_blocks * (net.width - 1)
    return StateCache(
        torch.empty(num_slots + num_blocks, _state_size(net), dtype=torch.float32, device=device),
        torch.empty(num_inputs, _input_size(net), dtype=dtype, device=device),
        table.device.zeros(num_slots),
        table.groups.index(net.retention),
    )


def planes(net: DeltaNet, cache: StateCache) -> list[Tensor]:
    """The snapshots."""
    num_slots = len(cache.committed)
    inputs = cache.inputs[num_slots * (MAX_DRAFTS + net.width - 1) :]
    return [as_plane(cache.states[num_slots:], 1), as_plane(inputs, net.width - 1)]


def _state_size(net: DeltaNet) -> int:
    return net.num_value_heads * net.key_size * net.value_size


def _input_size(net: DeltaNet) -> int:
    return -(-(net.num_channels + 2 * net.num_value_heads) // 16) * 16


def make_plan(runs: Runs, table: SlotTable, cache: StateCache, num_rows: int, width: int) -> Plan:
    """Once for each pass, since it advances `cache.committed`."""
    like, num_runs = runs.slots, len(runs.slots)
    room = num_rows + MAX_DRAFTS * min(num_rows, num_runs)
    plan = Plan(
        like.new_empty(num_runs, WALK_WIDTH.value),
        like.new_empty(room, width, TAP_WIDTH.value),
        like.new_empty(room),
        like.new_empty(1),
        table.blocks[cache.group],
    )
    _plan_walks[(1,)](
        *(*runs, cache.committed, plan.walks, plan.num_steps, plan.blocks),
        *(num_rows, *plan.blocks.shape),
        RUNS=num_runs,
    )
    _plan_taps[(triton.cdiv(room, span(like)),)](
        *plan, num_rows, *plan.blocks.shape, WIDTH=width, RUNS=num_runs, SPAN=span(like)
    )
    return plan


@triton.jit
def find_snapshot(blocks: tl.tensor, end: tl.tensor, is_wanted: tl.tensor) -> tl.tensor:
    """Of the slot's `blocks`, the one with the state before the position `end`, or `NO_SNAPSHOT`."""
    return tl.load(blocks + end // _BLOCK - 1, is_wanted & (end % _BLOCK == 0) & (end > 0), _NO_SNAPSHOT)


@triton.jit(do_not_specialize=["num_rows", "num_slots", "blocks_width"])
def _plan_walks(
    slots: tl.tensor,
    first_rows: tl.tensor,
    counts: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    first_unwritten: tl.tensor,
    committed: tl.tensor,
    walks: tl.tensor,
    num_steps: tl.tensor,
    blocks: tl.tensor,
    num_rows: tl.tensor,
    num_slots: tl.tensor,
    blocks_width: tl.tensor,
    RUNS: tl.constexpr,
) -> None:
    run = tl.arange(0, RUNS)
    slot, count, start = tl.load(slots + run), tl.load(counts + run), tl.load(starts + run)
    goes_on = (count > 0) & (start > 0) & (start != tl.load(first_unwritten + run))
    snapshot = find_snapshot(blocks + slot.to(tl.int64) * blocks_width, start, (count > 0) & ~goes_on)
    # The bounds matter only to a probe, whose runs follow no earlier one.
    num_replayed = tl.minimum(tl.maximum(start - tl.load(committed + slot), 0), _MAX_DRAFTS)
    num_replayed = tl.where(goes_on, num_replayed, 0)
    commit = tl.minimum(tl.maximum(tl.load(lengths + run), start + 1), start + count)

    walk = walks + run * WALK_WIDTH
    tl.store(walk + WALK_SLOT, slot)
    restored = tl.where(snapshot == _NO_SNAPSHOT, -1, num_slots + snapshot)
    tl.store(walk + SOURCE, tl.where(goes_on, slot, restored))
    tl.store(walk + FIRST_STEP, tl.cumsum(num_replayed + count, 0) - num_replayed - count)
    tl.store(walk + FIRST_ROW, tl.load(first_rows + run))
    tl.store(walk + BASE, start - num_replayed)
    tl.store(walk + START, start)
    tl.store(walk + COMMIT, commit)
    tl.store(walk + END, start + count)
    tl.store(num_steps, num_rows + tl.sum(num_replayed))
    tl.debug_barrier()  # several threads may read one slot's position
    tl.store(committed + slot, commit, count > 0)


@triton.jit(do_not_specialize=["num_rows", "num_slots", "blocks_width"])
def _plan_taps(
    walks: tl.tensor,
    taps: tl.tensor,
    ring_rows: tl.tensor,
    num_steps: tl.tensor,
    blocks: tl.tensor,
    num_rows: tl.tensor,
    num_slots: tl.tensor,
    blocks_width: tl.tensor,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    step, total = tl.program_id(0) * SPAN + tl.arange(0, SPAN), tl.load(num_steps)
    if tl.program_id(0) * SPAN >= total:
        return
    every_walk = walks + tl.arange(0, RUNS) * WALK_WIDTH
    number, index, is_live = find_run(tl.load(every_walk + END) - tl.load(every_walk + BASE), step)
    walk = walks + number * WALK_WIDTH
    slot, start, source = tl.load(walk + WALK_SLOT), tl.load(walk + START), tl.load(walk + SOURCE)
    own = tl.load(walk + BASE) + index  # the step's position
    is_row, is_restored = is_live & (own >= start), source >= num_slots
    snapshot = find_snapshot(blocks + slot.to(tl.int64) * blocks_width, own + 1, is_row)

    ring: tl.constexpr = _MAX_DRAFTS + WIDTH - 1
    is_kept = is_row & (own >= tl.load(walk + END) - ring)
    tl.store(ring_rows + step, tl.where(is_kept, slot * ring + own % ring, -1), step < total)
    restored_from = num_slots * ring + (source - num_slots) * (WIDTH - 1)
    for tap in tl.static_range(WIDTH):
        position = own - (WIDTH - 1) + tap
        in_ring = slot * ring + (position + ring) % ring
        row = tl.where(is_live & (position >= start), tl.load(walk + FIRST_ROW) + position - start, -1)
        read = tl.where(is_restored, restored_from + position - (start - (WIDTH - 1)), in_ring)
        read = tl.where(is_live & (position >= 0) & (position < start), read, -1)
        if tap == WIDTH - 1:
            row = tl.where(is_live, row, step - (total - num_rows))  # a padding row
        # A run that begins from a snapshot copies that one's inputs to its ring.
        write = tl.where(is_restored & (own == start) & (read >= 0), in_ring, -1)
        if tap > 0:
            in_snapshot = num_slots * ring + snapshot * (WIDTH - 1) + tap - 1
            write = tl.where(snapshot == _NO_SNAPSHOT, write, in_snapshot)
        at = taps + (step * WIDTH + tap) * TAP_WIDTH
        tl.store(at + ROW, row, step < total)
        tl.store(at + READ, read, step < total)
        tl.store(at + WRITE, write, step < total)
