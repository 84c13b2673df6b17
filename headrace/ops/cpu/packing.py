"""Packs weight matrices into the layout of csrc/matrix.h."""

from collections.abc import Callable
from ctypes import CDLL
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.ops.cpu import native
from headrace.ops.cpu.device import CpuDevice
from headrace.ops.cpu.native import padded
from headrace.ops.parts import Expert
from headrace.ops.quantized import dense

_PACK_ROWS = 1024  # widened to float32 at a time, so that loading needs little spare memory


@dataclass(frozen=True, slots=True)
class Packed:
    """One matrix, or `count` of one shape whose outputs follow each other."""

    matrix: native.Matrix
    # Of each, without padding.
    size: int  # of its result
    input_size: int
    count: int
    gated: bool
    biases: Tensor | None  # [count, padded outputs]


@dataclass(frozen=True, slots=True)
class PackedExperts:
    gate_up: Packed
    down: Packed


class Packer:
    def __init__(self, library: CDLL, device: CpuDevice, dtype: str) -> None:
        self._library, self._device, self._dtype = library, device, dtype

    def matrix(self, weight: Tensor, bias: Tensor | None, gated: bool) -> Packed:
        packed = self._allocate(1, weight, bias, gated)
        self._write(packed, 0, weight, bias)
        return packed

    def per_head(self, weights: Tensor) -> Packed:
        packed = self._allocate(len(weights), weights[0], None, gated=False)
        for head, weight in enumerate(weights):
            self._write(packed, head, weight, None)
        return packed

    def experts(self, count: int, read: Callable[[int], Expert]) -> PackedExperts:
        for number in range(count):
            expert = read(number)
            expert = expert._replace(gate_up=dense(expert.gate_up), down=dense(expert.down))
            if number == 0:
                gate_up = self._allocate(count, expert.gate_up, expert.gate_up_bias, gated=True)
                down = self._allocate(count, expert.down, expert.down_bias, gated=False)
            self._write(gate_up, number, expert.gate_up, expert.gate_up_bias)
            self._write(down, number, expert.down, expert.down_bias)
        return PackedExperts(gate_up, down)

    def _allocate(self, count: int, weight: Tensor, bias: Tensor | None, gated: bool) -> Packed:
        """For `count` matrices like this one."""
        arena, size = self._device.arena, len(weight) // 2 if gated else len(weight)
        outputs, inputs = 2 * padded(size) if gated else padded(size), padded(weight.shape[1])
        compact = self._dtype == "int16" and weight.dtype == torch.bfloat16
        bits = 8 if self._dtype == "int8" else 12 if compact else 16
        biases = None if bias is None else arena.floats(count, outputs)
        matrix = native.Matrix(
            data=arena.allocate(count * outputs * inputs * bits // 8),
            scales=arena.allocate(4 * count * outputs),
            bias=None if biases is None else biases.data_ptr(),
            outputs=count * outputs,
            inputs=inputs,
            compact=compact,
        )
        return Packed(matrix, size, weight.shape[1], count, gated, biases)

    def _write(self, packed: Packed, number: int, weight: Tensor, bias: Tensor | None) -> None:
        if packed.gated:
            weight = self._interleave(weight)
            bias = None if bias is None else self._interleave(bias[:, None])[:, 0]
        if packed.biases is not None and bias is not None:
            packed.biases[number, : len(bias)] = bias
        matrix, first = packed.matrix, number * packed.matrix.outputs // packed.count
        for part in weight.split(_PACK_ROWS):
            rows = _pad_to(part.float(), 1, matrix.inputs).contiguous()
            self._library.headrace_pack(self._device.context, matrix, rows.data_ptr(), first, len(rows))
            first += len(rows)

    def _interleave(self, weight: Tensor) -> Tensor:
        """Alternates a vector of gate rows with a vector of up rows, so one tile has both."""
        halves = _pad_to(weight.unflatten(0, (2, -1)), 1, padded(len(weight) // 2))
        vectors: Tensor = halves.unflatten(1, (-1, self._library.headrace_lanes()))
        return vectors.transpose(0, 1).flatten(0, 2)


def _pad_to(x: Tensor, dim: int, size: int) -> Tensor:
    """Unlike `pad`, it makes no copy if nothing is missing."""
    missing = size - x.shape[dim]
    return pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, missing)) if missing else x
