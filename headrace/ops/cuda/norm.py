"""RMS norm, together with the addition to the residual that comes before it."""

from dataclasses import dataclass, replace

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda import activation
from headrace.ops.cuda.inputs import (
    Gate,
    Inputs,
    allocate_rounded,
    round_rows,
    rounded_constants,
    store_rounded,
)
from headrace.ops.cuda.packing import Packed
from headrace.ops.reference.weights import Norm


@dataclass(slots=True, eq=False)
class Rows:
    """(values + branch_norm(branch)) * factor. That waits for its first use, so a norm's kernel can do it.

    A `gate` on the values waits too, for the kernel that rounds them.
    """

    values: Tensor
    branch: Tensor | None = None
    branch_norm: Norm | None = None
    factor: float = 1.0
    gate: Gate | None = None
    _normed: tuple[Norm, Tensor] | None = None  # a router and its experts read the same
    _is_lent: bool = False

    @property
    def is_pending(self) -> bool:
        return self.branch is not None or self.factor != 1

    def read(self, norm: Norm | None = None) -> Tensor:
        """As [rows, size], whose rows need not be adjacent."""
        if norm is None:
            self._apply_gate()
            if self.is_pending:
                self._launch(None, None)
            return self.values
        if self._normed is None or self._normed[0] is not norm:
            self._normed = norm, self.normalize(norm)
        return self._normed[1]

    def lend(self) -> Tensor:
        """For other rows that will read it later."""
        self._is_lent = True
        return self.read()

    def take(self) -> Tensor:
        """For a kernel that overwrites it."""
        return self.read().clone() if self._is_lent else self.read()

    def times(self, factor: float) -> "Rows":
        return replace(self, factor=self.factor * factor, _normed=None)

    def normalize(self, norm: Norm, out: Tensor | None = None) -> Tensor:
        out = self.values.new_empty(self.values.shape) if out is None else out
        self._launch(norm, out)
        return out

    def round(self, norm: Norm | None, weight: Packed) -> Inputs:
        """To the code of `weight`."""
        if norm is None:
            return round_rows(self.read() if self.is_pending else self.values, weight, self.gate)
        self._launch(norm, None, rounded := allocate_rounded(self.values, weight))
        return rounded

    def _apply_gate(self) -> None:
        if self.gate:
            self.values, self.gate = activation.gate(self.gate.gates, self.values, self.gate.activation), None

    def _launch(self, norm: Norm | None, out: Tensor | None, rounded: Inputs | None = None) -> None:
        self._apply_gate()
        num_rows, size = self.values.shape
        total = self.values.new_empty(num_rows, size) if self.is_pending else None
        wide = triton.next_power_of_2(rounded.values.shape[1] if rounded else size)
        rows = max(2048 // wide, 1)
        _norm[(triton.cdiv(num_rows, rows),)](
            *(self.values, self.branch, *arguments(self.branch_norm), float(self.factor), total),
            *(*arguments(norm), out, *(rounded or (None, None)), num_rows),
            STRIDE=self.values.stride(0),
            BRANCH_STRIDE=0 if self.branch is None else self.branch.stride(0),
            SIZE=size,
            WIDE=wide,
            ROWS=rows,
            **rounded_constants(rounded),
            num_warps=8,
        )
        if total is not None:
            self.values, self.branch, self.branch_norm, self.factor = total, None, None, 1.0


def arguments(norm: Norm | None) -> tuple[Tensor | None, float]:
    """For a kernel: the weight, and epsilon."""
    return (None, 0.0) if norm is None else (norm.weight, float(norm.epsilon))


@triton.jit
def inverse_rms(x: tl.tensor, epsilon: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Of each row of `x`, which has zeros from `SIZE` on."""
    return tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + epsilon)


@triton.jit
def _normalize(x: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, x.shape[1])[None, :]
    return x * inverse_rms(x, epsilon, SIZE) * tl.load(weight + column, column < SIZE, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["num_rows"])
def _norm(
    x: tl.tensor,
    branch: tl.tensor,
    branch_weight: tl.tensor,
    branch_epsilon: tl.tensor,
    factor: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor | None,
    codes: tl.tensor | None,
    scales: tl.tensor | None,
    num_rows: tl.tensor,
    STRIDE: tl.constexpr,
    BRANCH_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.arange(0, WIDE)[None, :]
    at, is_live = row * SIZE + column, (row < num_rows) & (column < SIZE)
    values = tl.load(x + row * STRIDE + column, is_live, 0.0)
    if total is not None:
        exact = values.to(tl.float32)
        if branch is not None:
            added = tl.load(branch + row * BRANCH_STRIDE + column, is_live, 0.0).to(tl.float32)
            if branch_weight is not None:
                added = _normalize(added, branch_weight, branch_epsilon, SIZE)
            exact += added
        values = (exact * factor).to(values.dtype)
        tl.store(total + at, values, is_live)
    if weight is not None:
        normed = _normalize(values.to(tl.float32), weight, epsilon, SIZE)
        if out is not None:
            tl.store(out + at, normed.to(values.dtype), is_live)
        else:
            store_rounded(normed, None, codes, scales, row, row < num_rows, 0, PADDED, GROUPS)
