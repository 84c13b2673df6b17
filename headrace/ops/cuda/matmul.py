"""A matrix product whose sums have one order, whatever the number of rows.

Every tile adds its products to one accumulator, from the first input to the last: there is no split-K. The
weights are the left operand, so that on Hopper even one row runs `wgmma`, 16 wide, and never `mma.sync`.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda import hardware
from headrace.ops.cuda.activation import activate

GROUP_ROWS = 2048  # programs that run together share so many rows, which then stay in the L2 cache


class Tile(NamedTuple):
    columns: int
    rows: int
    step: int  # inputs at a time
    num_warps: int
    num_stages: int  # at most


_TILES = (
    Tile(64, 64, 128, 4, 4),
    Tile(64, 16, 128, 4, 5),
    Tile(64, 32, 128, 4, 4),
    Tile(64, 128, 64, 4, 4),
    Tile(128, 128, 64, 8, 4),
    Tile(128, 256, 64, 8, 4),
)
_FLOAT32_TILES = (Tile(64, 64, 32, 4, 2),)  # exact float32 does not use the tensor cores


def all_tiles(dtype: torch.dtype) -> tuple[Tile, ...]:
    return _FLOAT32_TILES if dtype == torch.float32 else _TILES


@cache
def agreeing_tiles(device: torch.device, dtype: torch.dtype) -> tuple[Tile, ...]:
    """Those that give the first one's bits on this GPU. No manual says that a wider instruction must."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 256, generator=generator).to(device, dtype) for rows in (256, 128))
    tiles = all_tiles(dtype)
    sums = [linear(x, weight, None, (tile,), x.new_empty(256, 128, dtype=torch.float32)) for tile in tiles]
    return tuple(tile for tile, own in zip(tiles, sums, strict=True) if own is sums[0] or own.equal(sums[0]))


def choose_tile(tiles: tuple[Tile, ...], num_rows: int, outputs: int, gpu: hardware.Gpu) -> Tile:
    """The one that loads the least through the busiest multiprocessor."""

    def load(tile: Tile) -> int:
        num_programs = triton.cdiv(num_rows, tile.rows) * triton.cdiv(outputs, tile.columns)
        return int(triton.cdiv(num_programs, gpu.num_multiprocessors) * (tile.rows + tile.columns))

    return min(tiles, key=load)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, tiles: tuple[Tile, ...], out: Tensor | None = None
) -> Tensor:
    out = x.new_empty(len(x), len(weight)) if out is None else out
    _launch(x, weight[None], bias, 0, tiles, out)
    return out


def linear_per_head(x: Tensor, weights: Tensor, num_passed: int, tiles: tuple[Tile, ...]) -> Tensor:
    """`weights` is [heads, outputs, inputs]. Each head's first `num_passed` numbers are copied."""
    out = x.new_empty(len(x), len(weights) * (num_passed + weights.shape[1]))
    _launch(x, weights, None, num_passed, tiles, out)
    return out


def _launch(
    x: Tensor, weights: Tensor, bias: Tensor | None, num_passed: int, tiles: tuple[Tile, ...], out: Tensor
) -> None:
    num_heads, outputs, inputs = weights.shape
    gpu = hardware.describe(x.device)
    tile = choose_tile(tiles, len(x), num_heads * outputs, gpu)
    stage_bytes = (tile.rows + tile.columns) * tile.step * x.itemsize
    _linear[triton.cdiv(len(x), tile.rows) * triton.cdiv(outputs, tile.columns), num_heads](
        *(x, weights, bias, out, len(x), outputs, inputs, x.stride(0), out.stride(0)),
        COLUMNS=tile.columns,
        ROWS=tile.rows,
        STEP=tile.step,
        GROUP=GROUP_ROWS // tile.rows,
        IS_EVEN=inputs % tile.step == 0,
        PASSED=num_passed,
        num_warps=tile.num_warps,
        num_stages=min(tile.num_stages, gpu.shared_bytes // stage_bytes),
    )


@triton.jit
def locate_tile(
    num_rows: tl.tensor, column_tiles: tl.tensor, ROWS: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's place among the tiles of rows, and among those of columns."""
    group, index = tl.program_id(0) // (GROUP * column_tiles), tl.program_id(0) % (GROUP * column_tiles)
    row_tiles = tl.minimum((num_rows + ROWS - 1) // ROWS - group * GROUP, GROUP)
    return group * GROUP + index % row_tiles, index // row_tiles


@triton.jit
def list_outputs(
    column_tile: tl.tensor, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """[COLUMNS, 1]: a tile's rows of the matrix, which is gated if there is an activation. All exist."""
    own = tl.arange(0, COLUMNS)[:, None]
    if ACTIVATION is None:
        output = tl.minimum(column_tile * COLUMNS + own, OUTPUTS - 1)
    else:
        # Eight gates, then their eight values: so the tensor cores leave both in one thread.
        gate = tl.minimum(column_tile * (COLUMNS // 2) + own // 16 * 8 + own % 8, OUTPUTS // 2 - 1)
        output = gate + own // 8 % 2 * (OUTPUTS // 2)
    return output


@triton.jit
def finish(
    total: tl.tensor,
    bias: tl.tensor | None,
    output: tl.tensor,
    out_rows: tl.tensor,
    is_live: tl.tensor,
    column_tile: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Adds the bias to the sums of `list_outputs`, applies the activation, and stores them."""
    columns: tl.constexpr = total.shape[0]
    rows: tl.constexpr = total.shape[1]
    if bias is not None:
        total += tl.load(bias + output).to(tl.float32)
    if ACTIVATION is not None:
        gate, value = tl.split(tl.permute(tl.reshape(total, columns // 16, 2, 8, rows), 0, 2, 3, 1))
        total = tl.reshape(activate(gate, value, ACTIVATION), columns // 2, rows)
    size: tl.constexpr = OUTPUTS if ACTIVATION is None else OUTPUTS // 2
    column = column_tile * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
    tl.store(out_rows + column, total.to(out_rows.dtype.element_ty), is_live & (column < size))


@triton.jit(do_not_specialize=["num_rows"])
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    GROUP: tl.constexpr,
    IS_EVEN: tl.constexpr,
    PASSED: tl.constexpr,
) -> None:
    row_tile, column_tile = locate_tile(num_rows, (outputs + COLUMNS - 1) // COLUMNS, ROWS, GROUP)
    row = row_tile * ROWS + tl.arange(0, ROWS)[None, :]
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)[:, None]

    head = tl.program_id(1)
    x_row = x + row.to(tl.int64) * x_stride + head * (PASSED + inputs)
    out_row = out + row.to(tl.int64) * out_stride + head * (PASSED + outputs)
    if PASSED > 0:  # noqa: SIM102, as only this condition is known to the compiler
        if column_tile == 0:
            for start in range(0, PASSED, 16):
                passed = start + tl.arange(0, 16)[:, None]
                is_passed = (row < num_rows) & (passed < PASSED)
                tl.store(out_row + passed, tl.load(x_row + passed, is_passed), is_passed)

    k = tl.arange(0, STEP)
    weight_at = weight + (head * outputs + column).to(tl.int64) * inputs + k[None, :]
    x_at = x_row + PASSED + k[:, None]
    total = tl.full([COLUMNS, ROWS], 0, tl.float32)
    for start in range(0, inputs, STEP):
        has_weight, has_x = column < outputs, row < num_rows
        if not IS_EVEN:
            has_weight &= k[None, :] < inputs - start
            has_x &= k[:, None] < inputs - start
        a, b = tl.load(weight_at + start, has_weight, 0.0), tl.load(x_at + start, has_x, 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + column, column < outputs, 0.0).to(tl.float32)
    is_live = (row < num_rows) & (column < outputs)
    tl.store(out_row + PASSED + column, total.to(out.dtype.element_ty), is_live)
