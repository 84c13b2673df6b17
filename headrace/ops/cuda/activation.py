"""The gated activation."""

import triton
import triton.language as tl
from torch import Tensor

_SPAN = 2048


def gate(gate_up: Tensor, gelu: bool) -> Tensor:
    """From [row, gate | up] to activation(gate) * up."""
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    columns = min(triton.next_power_of_2(out.shape[1]), _SPAN)
    _gate[triton.cdiv(len(out), _SPAN // columns), triton.cdiv(out.shape[1], columns)](
        gate_up, out, len(out), SIZE=out.shape[1], ROWS=_SPAN // columns, COLUMNS=columns, GELU=gelu
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_live = (row < num_rows) & (column < SIZE)
    x = tl.load(gate_up + 2 * row * SIZE + column, is_live, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * SIZE + column, is_live, 0.0).to(tl.float32)
    share = tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x) if GELU else x)  # (1 + tanh y) / 2 of 2y
    tl.store(out + row * SIZE + column, (x * share * up).to(out.dtype.element_ty), is_live)
