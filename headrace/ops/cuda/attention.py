"""Paged attention over the tiles that `tiles.py` lists. A lane is a row with one of a KV head's query heads.

By default, a short run's tiles have 16 lanes and a long run's up to 128. Those are different matrix
instructions and layouts, and nothing promises that they sum in one order. So with `repeatable`:

- Every tile runs one compiled kernel, which folds each split on its own, in steps counted from position 0.
- Splits are merged in order, in that kernel or in `_merge_splits`. A merge has no sum across lanes, and the
  compiler fuses no multiplication of its own accord, so both give the same bits.
- A step or a split that a row cannot see leaves its sums exactly as they were.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda import hardware
from headrace.ops.cuda.kv_fp8 import SHRINKING, TO_VALUE, read, scale_at
from headrace.ops.cuda.layout import Runs
from headrace.ops.cuda.tiles import (
    END_SPLIT,
    FIRST_POSITION,
    FIRST_ROW,
    FIRST_SPLIT,
    MERGED_END_SPLIT,
    MERGED_FIRST_SPLIT,
    MERGED_ROW,
    MERGED_WIDTH,
    NUM_ROWS,
    PARTIAL_ROW,
    TILE_SLOT,
    TILE_WIDTH,
    Work,
    list_work,
    split_start,
)
from headrace.ops.cuda.tilings import choose_tilings
from headrace.ops.paged import Cache
from headrace.ops.table import SlotTable
from headrace.protocol.blocks import BLOCK_SIZE

_BLOCK = tl.constexpr(BLOCK_SIZE)
_LOG2_E = tl.constexpr(math.log2(math.e))
_FLOOR = tl.constexpr(-1e30)  # in place of a peak of minus infinity, which would make a NaN
_NO_WINDOW = 1 << 30
# A graph launches them all, even those that find no tile. So a small step gets few, which take turns.
_FEW_PROGRAMS, _MOST_PROGRAMS = 1024, 4096


class Attention:
    """For one layout of a pass. Layers with the same tiles share their list."""

    def __init__(self, runs: Runs, table: SlotTable, longest: int, repeatable: bool) -> None:
        self._runs, self._blocks, self._longest, self._repeatable = runs, table.blocks, longest, repeatable
        self._works: dict[tuple[int, ...], Work] = {}

    def attend(
        self,
        queries: Tensor,
        cache: Cache,
        scale: float,
        window: int,
        cap: float,
        sinks: Tensor | None = None,
        hides_first: bool = False,
        is_latent: bool = False,
    ) -> Tensor:
        """From [row, head, size] to the same. Padding rows are left unwritten: no other row reads them."""
        queries, window = queries.contiguous(), window or _NO_WINDOW
        num_rows, num_heads, query_size = queries.shape
        _, num_kv_heads, value_size = cache.values.shape
        key_size = query_size - value_size if is_latent else query_size
        group, width = num_heads // num_kv_heads, _widen(max(key_size, value_size))
        gpu, is_fp8 = hardware.describe(queries.device), cache.scales is not None
        tilings = choose_tilings(group, width, queries.itemsize, is_latent, is_fp8, gpu, self._repeatable)
        work = self._list_work(num_rows, window, *(max(tiling.lanes // group, 1) for tiling in tilings))

        sums = stats = None
        if work.partial_rows is not None:
            partials = (len(work.partial_rows), num_heads, work.max_splits)
            sums = queries.new_empty(*partials, value_size, dtype=torch.float32)
            stats = queries.new_empty(*partials, 2, dtype=torch.float32)
        out = queries.new_empty(num_rows, num_heads, value_size)
        num_programs = min(max(16 * num_rows, _FEW_PROGRAMS), _MOST_PROGRAMS)
        for tiles, tiling in zip((work.short, work.long), tilings, strict=True):
            if tiles is None:
                continue
            # A long run's tiles leave no partial sums, but with `repeatable` they run the same kernel.
            own_sums, own_stats = (sums, stats) if tiles is work.short or self._repeatable else (None, None)
            value_parts = 2 if tiling.halves_values else 1
            per_tile = value_parts * num_kv_heads * triton.cdiv(group, tiling.lanes)
            _attend[per_tile, min(len(tiles.tiles), triton.cdiv(num_programs, per_tile))](
                *(queries, cache.keys, cache.values, cache.scales, sinks, self._blocks[cache.group], *tiles),
                *(own_sums, own_stats, out, self._blocks.shape[2], work.max_splits),
                *(float(scale), float(cap), window),
                KV_HEADS=num_kv_heads,
                GROUP=group,
                KEY_SIZE=key_size,
                VALUE_SIZE=value_size,
                KEYS_WIDE=min(_widen(key_size), width // value_parts),
                VALUES_WIDE=_widen(value_size) // value_parts,
                LANES=tiling.lanes,
                STEP=tiling.step,
                IS_LATENT=is_latent,
                IS_CAPPED=bool(cap),
                HIDES_FIRST=hides_first,
                REPEATABLE=self._repeatable,
                num_warps=tiling.num_warps,
                num_stages=tiling.num_stages if queries.itemsize == 2 else 1,
                enable_fp_fusion=False,
            )
        if work.partial_rows is not None:
            lanes = max(1024 // _widen(value_size), 1)
            _merge_splits[(triton.cdiv(len(work.partial_rows) * num_heads, lanes),)](
                *(sums, stats, sinks, work.partial_rows, out, len(work.partial_rows), work.max_splits),
                HEADS=num_heads,
                LANES=lanes,
                SIZE=value_size,
                WIDE=_widen(value_size),
                enable_fp_fusion=False,
            )
        return out

    def _list_work(self, num_rows: int, window: int, *tile_rows: int) -> Work:
        if (key := (window, *tile_rows)) not in self._works:
            self._works[key] = list_work(self._runs, num_rows, self._longest, *key)
        return self._works[key]


def _widen(size: int) -> int:
    return max(int(triton.next_power_of_2(size)), 16)


@triton.jit(do_not_specialize=["blocks_width", "max_splits", "window"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    sinks: tl.tensor,
    blocks: tl.tensor,
    tiles: tl.tensor,
    num_tiles: tl.tensor,
    sums: tl.tensor,
    stats: tl.tensor,
    out: tl.tensor,
    blocks_width: tl.tensor,
    max_splits: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,  # of a latent key, only the part before its value
    VALUE_SIZE: tl.constexpr,
    KEYS_WIDE: tl.constexpr,
    VALUES_WIDE: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
    IS_LATENT: tl.constexpr,
    IS_CAPPED: tl.constexpr,
    HIDES_FIRST: tl.constexpr,
    REPEATABLE: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = KV_HEADS * GROUP
    QUERY_SIZE: tl.constexpr = KEY_SIZE + VALUE_SIZE if IS_LATENT else KEY_SIZE
    program, lane = tl.program_id(0), tl.arange(0, LANES)
    k, v = tl.arange(0, KEYS_WIDE)[None, :], tl.arange(0, VALUES_WIDE)[None, :]
    half = 0
    if VALUE_SIZE > VALUES_WIDE:
        program, half = program // 2, program % 2
    if GROUP > LANES:  # several programs share the group, and a tile has one row
        lane += program // KV_HEADS * LANES
    kv_head, other_v, v = program % KV_HEADS, v + (1 - half) * VALUES_WIDE, v + half * VALUES_WIDE
    row, own_head = lane // GROUP, kv_head * GROUP + lane % GROUP
    head = row * HEADS + own_head  # counted from the tile's first row
    count = tl.load(num_tiles)
    # What the compiler would hoist out of this loop would hold registers that the sums need.
    for turn in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        tile = tiles + (count - 1 - turn) * TILE_WIDTH  # a run's last tiles are its slowest, so they go first
        first_head = tl.load(tile + FIRST_ROW).to(tl.int64) * HEADS
        num_rows, first_position = tl.load(tile + NUM_ROWS), tl.load(tile + FIRST_POSITION)
        first_split, end_split = tl.load(tile + FIRST_SPLIT), tl.load(tile + END_SPLIT)
        is_live = row < num_rows
        is_stored = is_live[:, None] & (v < VALUE_SIZE)
        query_at = queries + first_head * QUERY_SIZE + head[:, None] * QUERY_SIZE
        query = tl.load(query_at + k, is_live[:, None] & (k < KEY_SIZE), 0.0)
        latent_query, other_query = query, query
        if IS_LATENT:
            latent_query = tl.load(query_at + KEY_SIZE + v, is_stored, 0.0)
            if VALUE_SIZE > VALUES_WIDE:
                other_query = tl.load(
                    query_at + KEY_SIZE + other_v, is_live[:, None] & (other_v < VALUE_SIZE), 0.0
                )
        elif KEY_SIZE > KEYS_WIDE:
            other_query = tl.load(
                query_at + KEYS_WIDE + k, is_live[:, None] & (k + KEYS_WIDE < KEY_SIZE), 0.0
            )
        block_table = blocks + tl.load(tile + TILE_SLOT).to(tl.int64) * blocks_width
        seen_from, seen_to = tl.maximum(first_position + 1 - window, 0), first_position + num_rows
        context = (keys + kv_head * KEY_SIZE, values + kv_head * VALUE_SIZE, kv_head, block_table, v, other_v)
        position = first_position + row
        reach = tl.minimum(tl.maximum(position, 1), window)[:, None] if HIDES_FIRST else window
        scoring = (query, latent_query, other_query, position, scale, cap, reach)

        if REPEATABLE:
            peak = tl.full([LANES], _FLOOR, tl.float32)
            mass = tl.full([LANES], 0, tl.float32)
            total = tl.full([LANES, VALUES_WIDE], 0, tl.float32)
            for split in range(first_split, end_split):
                start = tl.maximum(split_start(split), seen_from)
                end = tl.minimum(split_start(split + 1), seen_to)
                own_peak, own_mass, own_total = _fold(
                    scoring, context, scales, start, end,
                    KV_HEADS, KEY_SIZE, VALUE_SIZE, STEP, IS_LATENT, IS_CAPPED,
                )  # fmt: skip
                peak, mass, total = _merge(peak, mass, total, own_peak, own_mass, own_total)
        else:
            start = tl.maximum(split_start(first_split), seen_from)
            end = tl.minimum(split_start(end_split), seen_to)
            peak, mass, total = _fold(
                scoring, context, scales, start, end,
                KV_HEADS, KEY_SIZE, VALUE_SIZE, STEP, IS_LATENT, IS_CAPPED,
            )  # fmt: skip

        partial_row = tl.load(tile + PARTIAL_ROW)
        if partial_row < 0:
            result = _finish(peak, mass, total, sinks, own_head).to(out.dtype.element_ty)
            tl.store(out + first_head * VALUE_SIZE + (head[:, None] * VALUE_SIZE + v), result, is_stored)
        elif sums is not None:
            partial = (partial_row.to(tl.int64) * HEADS + head) * max_splits + first_split % max_splits
            tl.store(sums + partial[:, None] * VALUE_SIZE + v, total, is_stored)
            if half == 0:
                tl.store(stats + 2 * partial, peak, is_live)
                tl.store(stats + 2 * partial + 1, mass, is_live)


@triton.jit
def _fold(
    scoring: tl.tuple,
    context: tl.tuple,
    scales: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    KV_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    STEP: tl.constexpr,
    IS_LATENT: tl.constexpr,
    IS_CAPPED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The online softmax over a range of positions: each lane's peak score, its mass and its weighted sum."""
    KEY_STRIDE: tl.constexpr = KEY_SIZE + VALUE_SIZE if IS_LATENT else KV_HEADS * KEY_SIZE
    VALUE_STRIDE: tl.constexpr = KEY_STRIDE if IS_LATENT else KV_HEADS * VALUE_SIZE
    query, latent_query, other_query, position, scale, cap, reach = scoring
    keys, values, kv_head, block_table, v, other_v = context
    if scales is not None:
        scale *= SHRINKING
    k = tl.arange(0, query.shape[1])[None, :]
    peak = tl.full([query.shape[0]], _FLOOR, tl.float32)
    mass = tl.full([query.shape[0]], 0, tl.float32)
    total = tl.full([query.shape[0], v.shape[1]], 0, tl.float32)
    for step in range(start // STEP * STEP, end, STEP):
        seen = step + tl.arange(0, STEP)
        is_read = (seen >= start) & (seen < end)  # outside it a block may hold anything, NaN too
        block, offset = tl.load(block_table + seen // _BLOCK, is_read, 0), tl.arange(0, STEP) % _BLOCK
        place = (block * _BLOCK + offset).to(tl.int64)[:, None]
        key_at, value_at = keys + place * KEY_STRIDE, values + place * VALUE_STRIDE
        key = read(key_at + k, is_read[:, None], k < KEY_SIZE, query.dtype)
        value = read(value_at + v, is_read[:, None], v < VALUE_SIZE, query.dtype)
        if scales is not None:  # they multiply scores and weights, which are fewer than the codes
            key_scale_at = scale_at(scales, block, offset, kv_head, KV_HEADS)
            key_scale = tl.load(key_scale_at)[None, :]
            value_scale = tl.load(key_scale_at + TO_VALUE)[None, :]

        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if IS_LATENT:
            if scales is not None:  # so that both parts add up in one sum
                scores, key_scale = scores * (key_scale / value_scale), value_scale
            scores = tl.dot(latent_query, tl.trans(value), scores, input_precision="ieee")
            if v.shape[1] < VALUE_SIZE:
                other = read(value_at + other_v, is_read[:, None], other_v < VALUE_SIZE, query.dtype)
                scores = tl.dot(other_query, tl.trans(other), scores, input_precision="ieee")
        elif k.shape[1] < KEY_SIZE:  # in halves as well, whose addresses take fewer registers
            other_k = k + k.shape[1]
            other = read(key_at + other_k, is_read[:, None], other_k < KEY_SIZE, query.dtype)
            scores = tl.dot(other_query, tl.trans(other), scores, input_precision="ieee")
        if scales is not None:
            scores *= key_scale
        if IS_CAPPED:
            scores = (2 * tl.sigmoid(scores * (2 * scale / cap)) - 1) * (cap * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        distance = (position[:, None] - seen[None, :]).to(tl.uint32)  # so a later position is out of reach
        scores = tl.where(distance < reach.to(tl.uint32), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * fading + tl.sum(weights, 1)
        if scales is not None:  # a stale one may be NaN, and `is_read` would hold registers until here
            weights *= tl.where(tl.abs(value_scale) < 1e30, value_scale * SHRINKING, 0.0)
        total = tl.dot(weights.to(value.dtype), value, total * fading[:, None], input_precision="ieee")
    return peak, mass, total


@triton.jit
def _merge(
    peak: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    own_peak: tl.tensor,
    own_mass: tl.tensor,
    own_total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_peak = tl.maximum(peak, own_peak)
    fading, weight = tl.exp2(peak - new_peak), tl.exp2(own_peak - new_peak)
    return new_peak, mass * fading + own_mass * weight, total * fading[:, None] + own_total * weight[:, None]


@triton.jit
def _finish(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor, sinks: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """A sink far above the peak makes the mass infinite and the result zero, which is its limit."""
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + head) * _LOG2_E - peak)
    return total / mass[:, None]


@triton.jit(do_not_specialize=["max_partial_rows", "max_splits"])
def _merge_splits(
    sums: tl.tensor,
    stats: tl.tensor,
    sinks: tl.tensor,
    partial_rows: tl.tensor,
    out: tl.tensor,
    max_partial_rows: tl.tensor,
    max_splits: tl.tensor,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
    SIZE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    lane, v = tl.program_id(0) * LANES + tl.arange(0, LANES), tl.arange(0, WIDE)[None, :]
    entry, exists = partial_rows + lane // HEADS * MERGED_WIDTH, lane // HEADS < max_partial_rows
    first_split = tl.load(entry + MERGED_FIRST_SPLIT, exists, 0)
    num_splits = tl.load(entry + MERGED_END_SPLIT, exists, 0) - first_split
    furthest = tl.max(num_splits)
    if furthest > 0:
        peak = tl.full([LANES], _FLOOR, tl.float32)
        mass = tl.full([LANES], 0, tl.float32)
        total = tl.full([LANES, WIDE], 0, tl.float32)
        for index in range(furthest):
            partial = lane.to(tl.int64) * max_splits + (first_split + index) % max_splits
            sees = index < num_splits
            own_peak = tl.load(stats + 2 * partial, sees, _FLOOR)
            own_mass = tl.load(stats + 2 * partial + 1, sees, 0.0)
            own_total = tl.load(sums + partial[:, None] * SIZE + v, sees[:, None] & (v < SIZE), 0.0)
            peak, mass, total = _merge(peak, mass, total, own_peak, own_mass, own_total)
        head = tl.load(entry + MERGED_ROW, exists, 0).to(tl.int64) * HEADS + lane % HEADS
        result = _finish(peak, mass, total, sinks, lane % HEADS).to(out.dtype.element_ty)
        tl.store(out + head[:, None] * SIZE + v, result, (num_splits > 0)[:, None] & (v < SIZE))
