"""Gated activations, and the soft cap on logits."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.rows import locate, tile_rows
from headrace.ops.parts import Activation
from headrace.ops.reference.weights import CLAMP_LIMIT, CLAMP_SLOPE

_SILU, _GELU, _SIGMOID = (
    tl.constexpr(each.value) for each in (Activation.SILU, Activation.GELU, Activation.SIGMOID)
)
_LIMIT, _SLOPE = tl.constexpr(CLAMP_LIMIT), tl.constexpr(CLAMP_SLOPE)


def gate(gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
    """`gates` is as wide as `values`, or has one column."""
    out, gates = values.new_empty(values.shape), gates.expand_as(values)
    grid, tile = tile_rows(*out.shape)
    _gate[grid](
        *(gates, values, out, len(out)),
        GATES_STRIDE=gates.stride(0),
        GATES_STEP=gates.stride(1),
        VALUES_STRIDE=values.stride(0),
        ACTIVATION=activation.value,
        **tile,
    )
    return out


def soft_cap(logits: Tensor, cap: float) -> None:
    """In place."""
    grid, tile = tile_rows(*logits.shape)
    _soft_cap[grid](logits, len(logits), float(cap), **tile)


@triton.jit
def activate(gate: tl.tensor, value: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """In float32. `ACTIVATION` is an `Activation`'s value."""
    if ACTIVATION == _SILU:
        share = gate * tl.sigmoid(gate)
    elif ACTIVATION == _GELU:  # (1 + tanh y) / 2 is the sigmoid of 2y
        share = gate * tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate))
    elif ACTIVATION == _SIGMOID:
        share = tl.sigmoid(gate)
    else:
        gate = tl.minimum(gate, _LIMIT, tl.PropagateNan.ALL)
        share = gate * tl.sigmoid(gate * _SLOPE)
        value = tl.clamp(value, -_LIMIT, _LIMIT, tl.PropagateNan.ALL) + 1
    return share * value


@triton.jit(do_not_specialize=["num_rows"])
def _gate(
    gates: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    GATES_STRIDE: tl.constexpr,
    GATES_STEP: tl.constexpr,
    VALUES_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = locate(ROWS, COLUMNS)
    is_live = (row < num_rows) & (column < SIZE)
    gate = tl.load(gates + row * GATES_STRIDE + column * GATES_STEP, is_live, 0.0).to(tl.float32)
    value = tl.load(values + row * VALUES_STRIDE + column, is_live, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + column, activate(gate, value, ACTIVATION).to(out.dtype.element_ty), is_live)


@triton.jit(do_not_specialize=["num_rows"])
def _soft_cap(
    logits: tl.tensor,
    num_rows: tl.tensor,
    cap: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = locate(ROWS, COLUMNS)
    at, is_live = logits + row * SIZE + column, (row < num_rows) & (column < SIZE)
    raw = tl.load(at, is_live, 0.0)
    tl.store(at, ((2 * tl.sigmoid(raw.to(tl.float32) * (2 / cap)) - 1) * cap).to(raw.dtype), is_live)
