"""Paged attention. Prefill, decode and drafts run the one compiled kernel, so their sums have one order.

A context is cut into splits at fixed positions, 128 * i * (i + 1). Each split is folded on its own, in
steps counted from position zero, and a second kernel adds the splits up in order. A step that a row
cannot see leaves its sums exactly as they were.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.layout import Layout
from headrace.ops.paged import Cache
from headrace.protocol.blocks import BLOCK_SIZE

_BLOCK = tl.constexpr(BLOCK_SIZE)
_LOG2_E = tl.constexpr(math.log2(math.e))
_FLOOR = tl.constexpr(-1e30)  # in place of a peak of minus infinity, which would make a NaN
_ENOUGH_PROGRAMS = 512


def tile_rows(group: int) -> int:
    """The rows of one run that share a program, with all `group` heads that share their keys."""
    return max(64 // group, 1)


def attend(queries: Tensor, cache: Cache, layout: Layout, scale: float, window: int, cap: float) -> Tensor:
    """From [row, head, size] to the same."""
    num_rows, num_heads, key_size = queries.shape
    _, num_kv_heads, value_size = cache.values.shape
    group, num_tiles = num_heads // num_kv_heads, len(layout.tiles) // 3
    num_splits = next(i for i in range(1, 1 << 20) if 128 * i * (i + 1) >= layout.longest)
    sums = queries.new_empty(num_rows, num_heads, num_splits, value_size, dtype=torch.float32)
    stats = queries.new_empty(num_rows, num_heads, num_splits, 2, dtype=torch.float32)
    out = queries.new_empty(num_rows, num_heads, value_size)
    keys_wide, values_wide = (max(triton.next_power_of_2(each), 16) for each in (key_size, value_size))
    is_narrow = keys_wide * queries.itemsize <= 256

    side_by_side = min(max(_ENOUGH_PROGRAMS // (num_tiles * num_kv_heads), 1), num_splits)
    _fold_splits[num_tiles, num_kv_heads, side_by_side](
        *(queries.contiguous(), *cache, layout.positions, layout.tiles, layout.blocks, sums, stats),
        *(num_splits, float(scale), float(cap), window or 1 << 30),
        KV_HEADS=num_kv_heads,
        GROUP=group,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        KEYS_WIDE=keys_wide,
        VALUES_WIDE=values_wide,
        LANES=max(triton.next_power_of_2(group), 64),
        STEP=64 if is_narrow else 32,
        IS_CAPPED=bool(cap),
        num_warps=4 if is_narrow else 8,
        num_stages=2,
    )
    lanes = max(1024 // values_wide, 1)
    _add_splits[(triton.cdiv(num_rows * num_heads, lanes),)](
        *(sums, stats, layout.positions, out, num_rows, num_splits, window or 1 << 30),
        HEADS=num_heads,
        LANES=lanes,
        SIZE=value_size,
        WIDE=values_wide,
    )
    return out


@triton.jit(do_not_specialize=["num_splits", "window"])
def _fold_splits(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    tiles: tl.tensor,
    blocks: tl.tensor,
    sums: tl.tensor,
    stats: tl.tensor,
    num_splits: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEYS_WIDE: tl.constexpr,
    VALUES_WIDE: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
    IS_CAPPED: tl.constexpr,
) -> None:
    tile, kv_head = tiles + 3 * tl.program_id(0), tl.program_id(1)
    first_row, count, table = tl.load(tile), tl.load(tile + 1), blocks + tl.load(tile + 2)
    first_position = tl.load(positions + first_row)
    seen_from = tl.maximum(first_position + 1 - window, 0)
    seen_to = tl.where(count > 0, first_position + count, 0)

    lane = tl.arange(0, LANES)  # a row and one of its heads
    is_live, position = lane // GROUP < count, first_position + lane // GROUP
    head = ((first_row + lane // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + lane % GROUP
    k, v = tl.arange(0, KEYS_WIDE)[None, :], tl.arange(0, VALUES_WIDE)[None, :]
    query = tl.load(queries + head[:, None] * KEY_SIZE + k, is_live[:, None] & (k < KEY_SIZE), 0.0)

    for split in range(tl.program_id(2), num_splits, tl.num_programs(2)):
        start = tl.maximum(128 * split * (split + 1), seen_from // STEP * STEP)
        end = tl.minimum(128 * (split + 1) * (split + 2), seen_to)
        if start < end:
            peak = tl.full([LANES], _FLOOR, tl.float32)
            mass = tl.zeros([LANES], tl.float32)
            total = tl.zeros([LANES, VALUES_WIDE], tl.float32)
            for step in range(start, end, STEP):
                seen = step + tl.arange(0, STEP)
                is_written = seen < end  # the rest of a block may hold anything, NaN too
                block = tl.load(table + seen // _BLOCK, is_written, 0).to(tl.int64)
                slot = ((block * _BLOCK + seen % _BLOCK) * KV_HEADS + kv_head)[:, None]
                key = tl.load(keys + slot * KEY_SIZE + k, is_written[:, None] & (k < KEY_SIZE), 0.0)
                value = tl.load(values + slot * VALUE_SIZE + v, is_written[:, None] & (v < VALUE_SIZE), 0.0)

                scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
                if IS_CAPPED:
                    scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
                distance = position[:, None] - seen[None, :]
                scores = tl.where((distance >= 0) & (distance < window), scores * _LOG2_E, -float("inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights, fading = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
                peak, mass = new_peak, mass * fading + tl.sum(weights, 1)
                total = tl.dot(
                    weights.to(value.dtype), value, total * fading[:, None], input_precision="ieee"
                )
            part = head * num_splits + split
            tl.store(sums + part[:, None] * VALUE_SIZE + v, total, is_live[:, None] & (v < VALUE_SIZE))
            tl.store(stats + 2 * part, peak, is_live)
            tl.store(stats + 2 * part + 1, mass, is_live)


@triton.jit(do_not_specialize=["num_rows", "num_splits", "window"])
def _add_splits(
    sums: tl.tensor,
    stats: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    num_splits: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
    SIZE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    head = (tl.program_id(0) * LANES + tl.arange(0, LANES)[:, None]).to(tl.int64)
    is_live, v = head // HEADS < num_rows, tl.arange(0, WIDE)[None, :]
    position = tl.load(positions + head // HEADS, is_live, 0)
    furthest = tl.max(position)
    peak = tl.full([LANES, 1], _FLOOR, tl.float32)
    mass = tl.zeros([LANES, 1], tl.float32)
    total = tl.zeros([LANES, WIDE], tl.float32)
    for split in range(num_splits):
        start, end = 128 * split * (split + 1), 128 * (split + 1) * (split + 2)
        if start <= furthest:
            part, sees = (
                head * num_splits + split,
                is_live & (start <= position) & (end > position + 1 - window),
            )
            own_peak = tl.load(stats + 2 * part, sees, _FLOOR)
            new_peak = tl.maximum(peak, own_peak)
            fading, weight = tl.exp2(peak - new_peak), tl.exp2(own_peak - new_peak)
            peak, mass = new_peak, mass * fading + tl.load(stats + 2 * part + 1, sees, 0.0) * weight
            total = total * fading + tl.load(sums + part * SIZE + v, sees & (v < SIZE), 0.0) * weight
    tl.store(out + head * SIZE + v, (total / mass).to(out.dtype.element_ty), is_live & (v < SIZE))
