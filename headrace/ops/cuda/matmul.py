"""A matrix product whose sums have one order whatever the batch: one tiling, and no split of the inputs."""

import triton
import triton.language as tl
from torch import Tensor

_TILE = 64


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, inputs = weight.shape
    out = x.new_empty(len(x), outputs)
    # Rows first, so that programs which run together read the same weights.
    _linear[triton.cdiv(len(x), _TILE), triton.cdiv(outputs, _TILE)](
        *(x, weight, weight if bias is None else bias, out, len(x)),
        OUTPUTS=outputs,
        INPUTS=inputs,
        TILE=_TILE,
        STEP=256 // x.itemsize,
        HAS_BIAS=bias is not None,
        num_stages=3,
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    HAS_BIAS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]).to(tl.int64)
    column = (tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]).to(tl.int64)
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, INPUTS, STEP):
        k = start + tl.arange(0, STEP)
        a = tl.load(x + row * INPUTS + k[None, :], (row < num_rows) & (k[None, :] < INPUTS), 0.0)
        b = tl.load(weight + column * INPUTS + k[:, None], (column < OUTPUTS) & (k[:, None] < INPUTS), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    if HAS_BIAS:
        total += tl.load(bias + column, column < OUTPUTS, 0.0).to(tl.float32)
    tl.store(
        out + row * OUTPUTS + column, total.to(out.dtype.element_ty), (row < num_rows) & (column < OUTPUTS)
    )
