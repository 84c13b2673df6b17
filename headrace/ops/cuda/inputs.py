"""Brings rows into the form that a packed matrix multiplies: in its order, or rounded to its code.

A row's scales come from that row alone.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.activation import activate
from headrace.ops.cuda.decoding import IS_INTERPRETED
from headrace.ops.cuda.packing import INPUT_GROUP, Packed
from headrace.ops.cuda.rows import locate, tile_rows
from headrace.ops.parts import Activation
from headrace.ops.quantized import Code

_GROUP = tl.constexpr(INPUT_GROUP)
_LEAST_SCALE = tl.constexpr(1e-30)
_TILE_ROWS = 128  # scales have room for whole tiles, which read them without a mask
_WIDEST = 16384  # a wider row does not fit a program's registers, and is read twice


class Inputs(NamedTuple):
    values: Tensor  # if rounded, they are padded and interleaved as the matrix's codes are
    scales: Tensor | None = None  # float32 [rows, 1], or [rows, groups] if the matrix has groups


class Gate(NamedTuple):
    gates: Tensor
    activation: Activation


def allocate_rounded(x: Tensor, weight: Packed) -> Inputs:
    dtype = torch.int8 if weight.code == Code.INT8 else torch.float8_e4m3fn
    num_groups = 1 if weight.scales is None else triton.cdiv(weight.num_columns, INPUT_GROUP)
    scales = x.new_empty(triton.cdiv(len(x), _TILE_ROWS) * _TILE_ROWS, num_groups, dtype=torch.float32)
    return Inputs(x.new_empty(len(x), weight.num_columns, dtype=dtype), scales)


def rounded_constants(rounded: Inputs | None) -> dict[str, int]:
    """For `store_rounded`."""
    if rounded is None or rounded.scales is None:
        return {"PADDED": 0, "GROUPS": 0}
    return {"PADDED": rounded.values.shape[1], "GROUPS": rounded.scales.shape[1]}


def round_rows(x: Tensor, weight: Packed, gate: Gate | None = None) -> Inputs:
    """With a `gate`, its activation comes first."""
    rounded, wide = allocate_rounded(x, weight), min(triton.next_power_of_2(weight.num_columns), _WIDEST)
    rows = max(2048 // wide, 1)
    _round[(triton.cdiv(len(x), rows),)](
        *(x, gate.gates if gate else None, *rounded, len(x)),
        STRIDE=x.stride(0),
        GATES_STRIDE=gate.gates.stride(0) if gate else 0,
        ACTIVATION=gate.activation.value if gate else None,
        SIZE=x.shape[1],
        WIDE=wide,
        ROWS=rows,
        **rounded_constants(rounded),
        num_warps=16 if wide > 4096 else 8,
    )
    return rounded


def reorder(x: Tensor, weight: Packed, experts: Tensor | None = None) -> Tensor:
    """With `experts`, [rows, top_k], a row for each pair in its expert's order. `x` has rows or pairs."""
    out = x.new_empty(len(x) if experts is None else experts.numel(), weight.num_columns)
    grid, tile = tile_rows(*out.shape)
    _reorder[grid](
        *(x, weight.order, experts, out, len(out)),
        STRIDE=x.stride(0),
        INPUTS=x.shape[1],
        COPIES=len(out) // len(x),
        **tile,
    )
    return out


@triton.jit
def _sizes(values: tl.tensor) -> tl.tensor:
    """A NaN makes its scale infinite. `tl.max` would drop it, and no integer code can hold it."""
    return tl.where(values == values, tl.abs(values), float("inf"))


@triton.jit
def store_rounded(
    values: tl.tensor,
    largest: tl.tensor | None,
    codes: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    has_row: tl.tensor,
    start: tl.tensor,
    PADDED: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """`values` are float32, from column `start` on. `largest` is each row's, if they are not all of it."""
    rows: tl.constexpr = values.shape[0]
    wide: tl.constexpr = values.shape[1]
    dtype: tl.constexpr = codes.dtype.element_ty
    num_groups: tl.constexpr = 1 if GROUPS == 1 else wide // _GROUP
    groups = tl.reshape(values, rows, num_groups, wide // num_groups)
    if largest is None:
        largest = tl.max(_sizes(groups), 2)
    scale = tl.maximum(largest * (1 / 127 if dtype == tl.int8 else 1 / 448), _LEAST_SCALE)
    group = (0 if GROUPS == 1 else start // _GROUP) + tl.arange(0, num_groups)[None, :]
    tl.store(scales + row * GROUPS + group, scale, has_row & (group < GROUPS))

    scaled = tl.reshape(groups * (1 / scale)[:, :, None], rows, wide)
    if dtype == tl.int8:  # the sum's lowest bit counts ones
        rounded = (scaled + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        if IS_INTERPRETED:  # its conversion is right only where nothing is left to round
            power = (scaled.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
            large = tl.maximum(power, 2.0**-6) * (1.5 * 2**20)
            scaled = (scaled + large) - large
        rounded = scaled.to(dtype)
    rounded = tl.reshape(tl.permute(tl.reshape(rounded, rows, wide // 32, 2, 16), 0, 1, 3, 2), rows, wide)
    column = start + tl.arange(0, wide)[None, :]
    tl.store(codes + row * PADDED + column, rounded, has_row & (column < PADDED))


@triton.jit
def _load(
    x: tl.tensor,
    gates: tl.tensor | None,
    row: tl.tensor,
    has_row: tl.tensor,
    column: tl.tensor,
    STRIDE: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    is_live = has_row & (column < SIZE)
    values = tl.load(x + row * STRIDE + column, is_live, 0.0).to(tl.float32)
    if gates is not None:
        gate = tl.load(gates + row * GATES_STRIDE + column, is_live, 0.0).to(tl.float32)
        values = activate(gate, values, ACTIVATION)
    return values


@triton.jit(do_not_specialize=["num_rows"])
def _round(
    x: tl.tensor,
    gates: tl.tensor | None,
    codes: tl.tensor,
    scales: tl.tensor,
    num_rows: tl.tensor,
    STRIDE: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, lane = (
        (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64),
        tl.arange(0, WIDE)[None, :],
    )
    has_row, largest = row < num_rows, None
    if GROUPS == 1 and PADDED > WIDE:
        largest = tl.full([ROWS, 1], 0, tl.float32)
        for start in range(0, PADDED, WIDE):
            values = _load(x, gates, row, has_row, start + lane, STRIDE, GATES_STRIDE, ACTIVATION, SIZE)
            largest = tl.maximum(largest, tl.max(_sizes(values), 1)[:, None])
    for start in range(0, PADDED, WIDE):
        values = _load(x, gates, row, has_row, start + lane, STRIDE, GATES_STRIDE, ACTIVATION, SIZE)
        store_rounded(values, largest, codes, scales, row, has_row, start, PADDED, GROUPS)


@triton.jit(do_not_specialize=["num_rows"])
def _reorder(
    x: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor | None,
    out: tl.tensor,
    num_rows: tl.tensor,
    STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    COPIES: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = locate(ROWS, COLUMNS)
    is_live = (row < num_rows) & (column < SIZE)
    expert = 0 if experts is None else tl.load(experts + row, row < num_rows, 0)
    source = tl.load(order + expert * SIZE + tl.broadcast_to(column, ROWS, COLUMNS), is_live, INPUTS)
    values = tl.load(x + row // COPIES * STRIDE + source, source < INPUTS, 0.0)
    tl.store(out + row * SIZE + column, values, is_live)
