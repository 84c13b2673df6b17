"""Chooses how rows are multiplied by a matrix, from its format and their number."""

import torch
from torch import Tensor

from headrace.ops.cuda import matmul, quantized_matmul
from headrace.ops.cuda.inputs import Gate, Inputs, reorder
from headrace.ops.cuda.norm import Rows
from headrace.ops.cuda.packing import Packed
from headrace.ops.parts import Activation, Stacked
from headrace.ops.reference.weights import Matrix, Norm


def count_outputs(matrix: Matrix | Stacked) -> int:
    return sum(map(count_outputs, matrix.matrices)) if isinstance(matrix, Stacked) else len(matrix.weight)


class Products:
    def __init__(self, repeatable: bool, rounds_inputs: bool) -> None:
        self.repeatable, self.rounds_inputs = repeatable, rounds_inputs

    def tiles(self, like: Tensor) -> tuple[matmul.Tile, ...]:
        if self.repeatable and like.is_cuda:
            return matmul.agreeing_tiles(like.device, like.dtype)
        return matmul.all_tiles(like.dtype)

    def linear(
        self, x: Rows, norm: Norm | None, matrix: Matrix | Stacked, out: Tensor | None = None
    ) -> Tensor:
        out = x.values.new_empty(len(x.values), count_outputs(matrix)) if out is None else out
        if isinstance(matrix, Stacked):
            parts = out.split(list(map(count_outputs, matrix.matrices)), dim=1)
            for each, part in zip(matrix.matrices, parts, strict=True):
                self.linear(x, norm, each, part)
            return out
        weight, bias = matrix
        if isinstance(weight, Packed):
            inputs = self._prepare(x, norm, weight)
            if self._suits_torch(x, weight) and out.is_contiguous():
                return quantized_matmul.by_torch(inputs, weight, bias, out)
            return self._multiply_packed(inputs, weight, bias, out)
        assert isinstance(weight, Tensor)
        if self.repeatable:
            return matmul.linear(x.read(norm), weight, bias, self.tiles(weight), out)
        if bias is None:
            return torch.mm(x.read(norm), weight.T, out=out)
        return torch.addmm(bias, x.read(norm), weight.T, out=out)

    def gated(self, x: Rows, norm: Norm | None, matrix: Matrix | Stacked, activation: Activation) -> Rows:
        """The kernel for packed weights applies the activation itself."""
        weight, bias = matrix if isinstance(matrix, Matrix) else (None, None)
        if isinstance(weight, Packed) and not self._suits_torch(x, weight):
            out = x.values.new_empty(len(x.values), len(weight) // 2)
            return Rows(self._multiply_packed(self._prepare(x, norm, weight), weight, bias, out, activation))
        gates, values = self.linear(x, norm, matrix).chunk(2, dim=1)
        return Rows(values, gate=Gate(gates, activation))

    def _prepare(self, x: Rows, norm: Norm | None, weight: Packed) -> Inputs:
        if self.rounds_inputs and weight.rounds_inputs:
            return x.round(norm, weight)
        return Inputs(x.read(norm) if weight.order is None else reorder(x.read(norm), weight))

    def _suits_torch(self, x: Rows, weight: Packed) -> bool:
        return self.rounds_inputs and not self.repeatable and quantized_matmul.suits_torch(x.values, weight)

    def _multiply_packed(
        self,
        inputs: Inputs,
        weight: Packed,
        bias: Tensor | None,
        out: Tensor,
        activation: Activation | None = None,
    ) -> Tensor:
        widths = {tile.rows for tile in self.tiles(out)}
        tiles = tuple(
            each for each in quantized_matmul.all_tiles(inputs.values, weight) if each.rows in widths
        )
        plan = quantized_matmul.make_plan(inputs.values, weight, tiles, self.repeatable)
        return quantized_matmul.linear(inputs, weight, bias, plan, out, activation)
