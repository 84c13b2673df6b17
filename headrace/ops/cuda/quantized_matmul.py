"""Products with a packed matrix, and look-ups in one.

With few rows there are too few tiles to fill a GPU, so the columns are split among programs. The last of a
tile's programs to finish adds their sums, from the first to the last. With `repeatable` the splits depend
on the matrix alone, and with many rows one program takes them in turn, which gives the same bits.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda import hardware
from headrace.ops.cuda.decoding import decode, rescale, sum_products
from headrace.ops.cuda.inputs import Inputs
from headrace.ops.cuda.matmul import GROUP_ROWS, Tile, finish, list_outputs, locate_tile
from headrace.ops.cuda.packing import Packed
from headrace.ops.parts import Activation
from headrace.ops.quantized import Code

# By the bits of a code, from the fewest rows to the most.
_TILES = {
    4: (Tile(64, 16, 256, 4, 3), Tile(64, 32, 256, 4, 3), Tile(64, 64, 128, 4, 4), Tile(128, 128, 128, 8, 3)),
    8: (Tile(64, 16, 128, 4, 4), Tile(64, 32, 128, 4, 4), Tile(64, 64, 128, 4, 4), Tile(128, 128, 128, 8, 4)),
}
_FLOAT32_TILES = (Tile(32, 64, 64, 4, 2),)
_SPLIT_UNIT = 256  # columns; a multiple of every step
_LEAST_SPAN = 1024
_MOST_SPLITS = 8
_MOST_RESIDENT = 4  # programs on a multiprocessor
_MOST_REGISTERS = {Code.INT4: 128, Code.FP4: 168}  # in the narrowest tile, so that four or three fit
_MOST_FEW_ROWS = 64


class Plan(NamedTuple):
    tile: Tile
    span: int  # the columns of a split
    is_parallel: bool  # each split has its own program


def all_tiles(x: Tensor, weight: Packed) -> tuple[Tile, ...]:
    if x.dtype == torch.float32:
        return _FLOAT32_TILES
    tiles = _TILES[weight.code.bits]
    # Without `wgmma` the rows pass through registers too, which leaves no room for the largest tile.
    return tiles if hardware.describe(x.device).has_wgmma else tiles[:-1]


def stage_bytes(tile: Tile, x: Tensor, weight: Packed) -> int:
    scale_bytes = (
        0 if weight.scales is None else weight.scales.itemsize * triton.cdiv(tile.step, weight.group_size)
    )
    return int(
        tile.rows * tile.step * x.itemsize + tile.columns * (tile.step * weight.code.bits // 8 + scale_bytes)
    )


def make_plan(x: Tensor, weight: Packed, tiles: tuple[Tile, ...], repeatable: bool) -> Plan:
    gpu = hardware.describe(x.device)

    def count_splits(tile: Tile, num_rows: int) -> int:
        """As many as run at once."""
        num_tiles = triton.cdiv(num_rows, tile.rows) * triton.cdiv(len(weight), tile.columns)
        num_resident = min(max(128 // tile.rows, 1), _MOST_RESIDENT)
        return max(int(num_resident * gpu.num_multiprocessors // num_tiles), 1)

    tile = next((tile for tile in tiles if tile.rows >= len(x)), tiles[-1])
    wanted = count_splits(tiles[0], 1) if repeatable else count_splits(tile, len(x))
    if repeatable and x.itemsize == 1:
        wanted = 1  # a step's sums are already apart from the total, and a third set would spill
    num_splits = max(min(wanted, weight.num_columns // _LEAST_SPAN, _MOST_SPLITS), 1)
    span = min(triton.cdiv(weight.num_columns, num_splits * _SPLIT_UNIT) * _SPLIT_UNIT, weight.num_columns)
    if span == weight.num_columns or count_splits(tile, len(x)) > 1:
        return Plan(tile, span, is_parallel=span < weight.num_columns)
    return Plan(tile._replace(step=64), span, is_parallel=False)  # it keeps a second set of sums


def linear(
    inputs: Inputs,
    weight: Packed,
    bias: Tensor | None,
    plan: Plan,
    out: Tensor,
    activation: Activation | None = None,
) -> Tensor:
    """With an activation, the matrix is gated."""
    x, tile = inputs.values, plan.tile
    num_tiles = triton.cdiv(len(x), tile.rows) * triton.cdiv(len(weight), tile.columns)
    num_splits, partials, arrivals = triton.cdiv(weight.num_columns, plan.span), None, None
    if plan.is_parallel:
        partials = x.new_empty(num_tiles, num_splits, tile.rows, tile.columns, dtype=torch.float32)
        arrivals = _arrivals(x.device)
    most_stages = hardware.describe(x.device).shared_bytes // stage_bytes(tile, x, weight)
    _packed_linear[num_tiles, num_splits if plan.is_parallel else 1](
        *(*inputs, *weight.operands, bias, out, partials, arrivals, len(x)),
        X_STRIDE=x.stride(0),
        OUT_STRIDE=out.stride(0),
        OUTPUTS=len(weight),
        FORMAT=weight.format,
        ACTIVATION=None if activation is None else activation.value,
        SPAN=plan.span,
        SPLITS=num_splits,
        COLUMNS=tile.columns,
        ROWS=tile.rows,
        STEP=tile.step,
        GROUP=GROUP_ROWS // tile.rows,
        num_warps=tile.num_warps,
        num_stages=min(tile.num_stages, most_stages),
        maxnreg=_MOST_REGISTERS.get(weight.code) if tile.rows == 16 else None,
    )
    return out


def suits_torch(x: Tensor, weight: Packed) -> bool:
    """Hopper's FP8 with a scale for each row, and too many rows to be waiting for the weights."""
    is_rowwise = weight.code == Code.FP8 and weight.rounds_inputs and weight.scales is None
    is_hopper = not x.is_cpu and hardware.describe(x.device).has_wgmma
    return (
        is_rowwise
        and is_hopper
        and x.dtype == torch.bfloat16
        and len(x) > _MOST_FEW_ROWS
        and len(weight) % 16 == 0
    )


def by_torch(inputs: Inputs, weight: Packed, bias: Tensor | None, out: Tensor) -> Tensor:
    """Both operands' columns are interleaved alike, so it need not know. Its order of summing may vary."""
    x, x_scales = inputs
    assert x_scales is not None
    scales = x_scales[: len(x)], weight.row_scales[None]
    return torch._scaled_mm(x, weight.codes.view(x.dtype).T, *scales, bias, out_dtype=out.dtype, out=out)


def embed(table: Packed, ids: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """An id beyond the table gets its last row."""
    out, rows, step = ids.new_empty(len(ids), table.num_inputs, dtype=dtype), 8, 256
    _packed_rows[triton.cdiv(len(ids), rows), triton.cdiv(table.num_columns, step)](
        *(*table.operands, table.order, ids, out, len(ids), len(table), float(scale)),
        SIZE=table.num_inputs,
        FORMAT=table.format,
        ROWS=rows,
        STEP=step,
    )
    return out


@cache
def _arrivals(device: torch.device) -> Tensor:
    """A count for each tile, which is zero between launches. The first call comes before any capture."""
    size = _MOST_RESIDENT * hardware.describe(device).num_multiprocessors
    return torch.zeros(size, dtype=torch.int32, device=device)


@triton.jit(do_not_specialize=["num_rows"])
def _packed_linear(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    codes: tl.tensor,
    scales: tl.tensor | None,
    row_scales: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    partials: tl.tensor | None,
    arrivals: tl.tensor | None,
    num_rows: tl.tensor,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SPAN: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    row_tile, column_tile = locate_tile(num_rows, (OUTPUTS + COLUMNS - 1) // COLUMNS, ROWS, GROUP)
    row = row_tile * ROWS + tl.arange(0, ROWS)[None, :]
    row, is_live = row.to(tl.int64), row < num_rows
    output = list_outputs(column_tile, OUTPUTS, ACTIVATION, COLUMNS).to(tl.int64)

    total = tl.full([COLUMNS, ROWS], 0, tl.float32)
    for turn in range(SPLITS if partials is None else 1):
        first = (turn if partials is None else tl.program_id(1)) * SPAN
        sums = sum_products(
            codes, scales, output, x, x_scales, row, is_live, first, SPAN, X_STRIDE, FORMAT, STEP
        )
        total = total + sums if partials is None and SPLITS > 1 else sums

    if partials is not None:
        at = partials + tl.program_id(0) * (SPLITS * ROWS * COLUMNS)
        at += tl.arange(0, ROWS)[None, :] * COLUMNS + tl.arange(0, COLUMNS)[:, None]
        tl.store(at + tl.program_id(1) * (ROWS * COLUMNS), total, is_live)
        tl.debug_barrier()  # all threads have stored, before one of them says so
        if tl.atomic_add(arrivals + tl.program_id(0), 1, sem="acq_rel") < SPLITS - 1:
            return
        tl.store(arrivals + tl.program_id(0), 0)
        total = tl.full([COLUMNS, ROWS], 0, tl.float32)
        for split in tl.range(SPLITS, loop_unroll_factor=SPLITS if ROWS <= 32 else 1):
            total += tl.load(at + split * (ROWS * COLUMNS), is_live, 0.0, cache_modifier=".cg")

    total = rescale(total, row_scales, output, x_scales, row, FORMAT)
    finish(total, bias, output, out + row * OUT_STRIDE, is_live, column_tile, OUTPUTS, ACTIVATION)


@triton.jit(do_not_specialize=["num_rows", "num_sources"])
def _packed_rows(
    codes: tl.tensor,
    scales: tl.tensor | None,
    row_scales: tl.tensor,
    order: tl.tensor | None,
    ids: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    num_sources: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row, start = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64), tl.program_id(1) * STEP
    source = tl.minimum(tl.maximum(tl.load(ids + row, row < num_rows, 0), 0), num_sources - 1).to(tl.int64)
    values = decode(codes, scales, source, start, FORMAT, STEP, False, tl.float32)
    values *= tl.load(row_scales + source) * scale
    column = start + tl.arange(0, STEP)[None, :]
    if order is not None:
        column = tl.load(order + column, column < FORMAT.num_columns, SIZE)
    tl.store(out + row * SIZE + column, values.to(out.dtype.element_ty), (row < num_rows) & (column < SIZE))
