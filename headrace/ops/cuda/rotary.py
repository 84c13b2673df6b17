"""The heads' norms, the rotary embedding and the write to the cache, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda import norm
from headrace.ops.cuda.kv_fp8 import TO_VALUE, narrow, scale_at
from headrace.ops.cuda.layout import Layout
from headrace.ops.cuda.norm import inverse_rms
from headrace.ops.cuda.rows import locate, tile_rows
from headrace.ops.paged import Cache
from headrace.ops.parts import Heads
from headrace.ops.reference.weights import Norm, Rotary
from headrace.protocol.blocks import BLOCK_SIZE

_BLOCK = tl.constexpr(BLOCK_SIZE)
_TILE_SIZE = 2048


def look_up_angles(rotary: Rotary, layout: Layout, image_places: Tensor) -> Tensor:
    """Each row's [cos | sin], once for all the layers that have this rotary."""
    angles = rotary.table.new_empty(len(layout.positions), rotary.table.shape[1])
    grid, tile = tile_rows(*angles.shape)
    _look_up_angles[grid](
        *(rotary.table, rotary.axes, layout.rotary_positions, layout.batch_rows, image_places),
        *(angles, len(angles), len(rotary.table)),
        **tile,
    )
    return angles


def rotate_and_store(x: Tensor, heads: Heads, cache: Cache | None, angles: Tensor, layout: Layout) -> Tensor:
    """From [row, queries | keys | values] to the queries."""
    queries = x.new_empty(len(x), heads.num_heads * heads.size)
    norms = (heads.query_norm, heads.key_norm, heads.value_norm)
    _launch(x, queries, cache, norms, angles, layout, heads.size, heads.size)
    return queries


def store_latent(x: Tensor, heads: Heads, cache: Cache, angles: Tensor, layout: Layout) -> None:
    """The front of the key turns as a key does, and the latent is normed as a value is."""
    norms = (None, None, heads.key_norm)
    _launch(x, None, cache, norms, angles, layout, heads.size - heads.latent_size, heads.latent_size)


def _launch(
    x: Tensor,
    queries: Tensor | None,
    cache: Cache | None,
    norms: tuple[Norm | None, ...],
    angles: Tensor,
    layout: Layout,
    size: int,
    value_size: int,
) -> None:
    num_heads = 0 if queries is None else queries.shape[1] // size
    num_kv_heads = 0 if cache is None else cache.keys.shape[1]
    stores = (
        (None,) * 4 if cache is None else (cache.keys, cache.values, cache.scales, layout.places[cache.group])
    )
    lanes = max(_TILE_SIZE // triton.next_power_of_2(max(size, value_size)), 1)
    query_programs, key_programs = (triton.cdiv(len(x) * each, lanes) for each in (num_heads, num_kv_heads))
    _rotate_and_store[(query_programs + 2 * key_programs,)](
        *(x, angles, queries, *stores, *(each for own in norms for each in norm.arguments(own))),
        *(len(x), query_programs, key_programs),
        HEADS=num_heads,
        KV_HEADS=num_kv_heads,
        STRIDE=x.stride(0),
        CACHE_STRIDE=0 if cache is None else cache.keys.stride(0),
        SIZE=size,
        VALUE_SIZE=value_size,
        WIDE=triton.next_power_of_2(size),
        VALUES_WIDE=triton.next_power_of_2(value_size),
        HALF=angles.shape[1] // 2,
        LANES=lanes,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["num_rows", "table_rows"])
def _look_up_angles(
    table: tl.tensor,
    axes: tl.tensor,
    positions: tl.tensor,
    batch_rows: tl.tensor,
    image_places: tl.tensor,
    angles: tl.tensor,
    num_rows: tl.tensor,
    table_rows: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = locate(ROWS, COLUMNS)
    is_live = (row < num_rows) & (column < SIZE)
    axis = tl.load(axes + column % (SIZE // 2))
    place = tl.load(image_places + 3 * tl.load(batch_rows + row, row < num_rows, 0) + axis)
    position = tl.where(place < 0, tl.load(positions + row, row < num_rows, 0), place)
    position = tl.minimum(tl.maximum(position, 0), table_rows - 1)  # a draft model's table may be shorter
    angle = tl.load(table + position.to(tl.int64) * SIZE + column, is_live)
    tl.store(angles + row * SIZE + column, angle, is_live)


@triton.jit(do_not_specialize=["num_rows", "query_programs", "key_programs"])
def _rotate_and_store(
    x: tl.tensor,
    angles: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    places: tl.tensor,
    query_weight: tl.tensor,
    query_epsilon: tl.tensor,
    key_weight: tl.tensor,
    key_epsilon: tl.tensor,
    value_weight: tl.tensor,
    value_epsilon: tl.tensor,
    num_rows: tl.tensor,
    query_programs: tl.tensor,
    key_programs: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    STRIDE: tl.constexpr,
    CACHE_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDE: tl.constexpr,
    VALUES_WIDE: tl.constexpr,
    HALF: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """The first programs take the queries, the next the keys, and the last the values."""
    program = tl.program_id(0)
    if program < query_programs:
        if queries is not None:
            _copy_heads(
                x, queries, None, None, query_weight, query_epsilon, angles, program, num_rows,
                STRIDE, HEADS * SIZE, HEADS, SIZE, WIDE, HALF, LANES, 0,
            )  # fmt: skip
    elif keys is not None:
        program -= query_programs
        if program < key_programs:
            _copy_heads(
                x + HEADS * SIZE, keys, scales, places, key_weight, key_epsilon, angles, program, num_rows,
                STRIDE, CACHE_STRIDE, KV_HEADS, SIZE, WIDE, HALF, LANES, 0,
            )  # fmt: skip
        else:
            _copy_heads(
                x + (HEADS + KV_HEADS) * SIZE, values, scales, places, value_weight, value_epsilon, None,
                program - key_programs, num_rows,
                STRIDE, CACHE_STRIDE, KV_HEADS, VALUE_SIZE, VALUES_WIDE, HALF, LANES, TO_VALUE,
            )  # fmt: skip


@triton.jit
def _copy_heads(
    source: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    places: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    angles: tl.tensor,
    program: tl.tensor,
    num_rows: tl.tensor,
    SOURCE_STRIDE: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDE: tl.constexpr,
    HALF: tl.constexpr,
    LANES: tl.constexpr,
    SCALE_OFFSET: tl.constexpr,
) -> None:
    """Norms them if there is a weight, and turns them if there are angles. Without places, rows stay put."""
    lane = program * LANES + tl.arange(0, LANES)[:, None]  # a row's head
    row, head = (lane // HEADS).to(tl.int64), lane % HEADS
    place = row if places is None else tl.load(places + row, row < num_rows, -1).to(tl.int64)
    own = tl.arange(0, WIDE)[None, :]
    at, is_live = source + row * SOURCE_STRIDE + head * SIZE, (row < num_rows) & (own < SIZE)
    a = tl.load(at + own, is_live, 0.0).to(tl.float32)
    if weight is not None:
        factor = inverse_rms(a, epsilon, SIZE)
        a = a * factor * tl.load(weight + own, own < SIZE, 0.0).to(tl.float32)
    if angles is not None:
        other = (own + HALF) % (2 * HALF)  # as a remainder, which lets the compiler load whole vectors
        turns = is_live & (own < 2 * HALF)
        b = tl.load(at + other, turns, 0.0).to(tl.float32)
        if weight is not None:
            b = b * factor * tl.load(weight + other).to(tl.float32)
        angle = angles + row * (2 * HALF) + own % HALF
        cos, sin = tl.load(angle, turns, 1.0), tl.load(angle + HALF, turns, 0.0)
        a = a * cos + tl.where(own < HALF, -b, b) * sin
    if scales is not None:
        a, scale = narrow(a)
        key_scale_at = scale_at(scales, place // _BLOCK, place % _BLOCK, head, HEADS)
        tl.store(key_scale_at + SCALE_OFFSET, scale, place >= 0)
    target_at = target + place * TARGET_STRIDE + head * SIZE + own
    tl.store(target_at, a.to(target.dtype.element_ty), is_live & (place >= 0))
