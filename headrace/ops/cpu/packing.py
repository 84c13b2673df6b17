"""Packs weight matrices into the layouts of csrc/matrix.h and csrc/quantized_matrix.h."""

from collections.abc import Callable, Hashable
from ctypes import CDLL
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.ops.cpu import native
from headrace.ops.cpu.arena import Arena
from headrace.ops.cpu.device import CpuDevice
from headrace.ops.cpu.native import padded
from headrace.ops.parts import Expert
from headrace.ops.quantized import Quantized, Weight, layout
from headrace.protocol.errors import StartupError

_PACK_ROWS = 1024  # widened to float32 at a time, so that loading needs little spare memory
_PANEL_STRIPS = 4
_SCALE_TYPES = (None, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn)  # csrc/interface.h


@dataclass(frozen=True, slots=True)
class Packed:
    """One matrix, or `count` of one shape and layout whose outputs follow each other."""

    matrix: native.Matrix
    # Of each, without padding.
    size: int  # of its result
    input_size: int
    count: int
    gated: bool
    layout: Hashable
    tensors: dict[str, Tensor]  # what the fields of `matrix` point to, each with a first axis of `count`

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors.values())


@dataclass(frozen=True, slots=True)
class PackedExperts:
    gate_up: Packed
    down: Packed


class Packer:
    def __init__(self, library: CDLL, device: CpuDevice, dtype: str, arena: Arena) -> None:
        self._library, self._device, self._dtype, self._arena = library, device, dtype, arena
        self._lanes = int(library.headrace_lanes())

    def matrix(self, weight: Weight, bias: Tensor | None, gated: bool) -> Packed:
        packed = self._allocate(1, weight, bias, gated)
        self._write(packed, 0, weight, bias)
        return packed

    def per_head(self, weights: Tensor) -> Packed:
        packed = self._allocate(len(weights), weights[0], None, gated=False)
        for head, weight in enumerate(weights):
            self._write(packed, head, weight, None)
        return packed

    def experts(self, count: int, read: Callable[[int], Expert], gated: bool) -> PackedExperts:
        for number in range(count):
            expert = read(number)
            if number == 0:
                gate_up = self._allocate(count, expert.gate_up, expert.gate_up_bias, gated)
                down = self._allocate(count, expert.down, expert.down_bias, gated=False)
            if (layout(expert.gate_up), layout(expert.down)) != (gate_up.layout, down.layout):
                raise StartupError(f"Experts 0 and {number} of one layer are quantized differently.")
            self._write(gate_up, number, expert.gate_up, expert.gate_up_bias)
            self._write(down, number, expert.down, expert.down_bias)
        return PackedExperts(gate_up, down)

    def _allocate(self, count: int, weight: Weight, bias: Tensor | None, gated: bool) -> Packed:
        """For `count` matrices like this one."""
        size = len(weight) // 2 if gated else len(weight)
        outputs = 2 * padded(size) if gated else padded(size)
        matrix, tensors = native.Matrix(outputs=count * outputs), {}

        def allocate(field: str, dtype: torch.dtype, *shape: int) -> None:
            tensors[field] = self._arena.tensor(dtype, count, *shape)
            setattr(matrix, field, tensors[field].data_ptr())

        if isinstance(weight, Quantized):
            matrix.storage, matrix.inputs, bits = weight.code, padded(weight.num_columns), weight.code.bits
            if weight.scales is not None:
                matrix.group_size, matrix.num_groups = (
                    weight.group_size,
                    -(-matrix.inputs // weight.group_size),
                )
                matrix.scale_type = _SCALE_TYPES.index(weight.scales.dtype)
                panel_outputs = _PANEL_STRIPS * self._lanes
                by_panel = outputs // panel_outputs, matrix.num_groups, panel_outputs
                allocate("group_scales", weight.scales.dtype, *by_panel)
                if weight.zeros is not None:
                    allocate("zeros", torch.int8, *by_panel)
            if weight.order is not None:
                allocate("order", torch.int32, matrix.inputs)
        else:
            is_compact = self._dtype == "int16" and weight.dtype == torch.bfloat16
            matrix.storage, bits = (native.COMPACT, 12) if is_compact else (native.PLAIN, 16)
            matrix.inputs = padded(weight.shape[1])
        allocate("data", torch.uint8, outputs * matrix.inputs * bits // 8)
        allocate("scales", torch.float32, outputs)
        if bias is not None:
            allocate("bias", torch.float32, outputs)
        return Packed(matrix, size, weight.shape[1], count, gated, layout(weight), tensors)

    def _write(self, packed: Packed, number: int, weight: Weight, bias: Tensor | None) -> None:
        rows, own = self._source_rows(packed), {name: each[number] for name, each in packed.tensors.items()}
        first = number * len(rows)
        if "bias" in own and bias is not None:
            own["bias"].copy_(bias[rows])
        if isinstance(weight, Quantized):
            _write_scales(own, weight, rows)  # first, since recoding FP8 changes them
            self._write_codes(packed.matrix, first, weight.codes, rows)
            return
        if weight.dtype in (torch.bfloat16, torch.float32):
            return self._write_values(packed.matrix, first, weight, rows)
        for part in rows.split(_PACK_ROWS):
            values, in_turn = weight.index_select(0, part).float(), torch.arange(len(part), dtype=torch.int32)
            self._write_values(packed.matrix, first, values, in_turn)
            first += len(part)

    def _write_values(self, matrix: native.Matrix, first: int, values: Tensor, rows: Tensor) -> None:
        values, size = values if values.stride(1) == 1 else values.contiguous(), values.itemsize
        source = native.Codes(values.data_ptr(), size * values.stride(0), size * values.shape[1], size == 2)
        self._library.headrace_pack(self._device.context, matrix, source, rows.data_ptr(), first, len(rows))

    def _write_codes(self, matrix: native.Matrix, first: int, codes: Tensor, rows: Tensor) -> None:
        codes = codes if codes.stride(1) == 1 else codes.contiguous()
        source = native.Codes(codes.data_ptr(), codes.stride(0), codes.shape[1])
        self._library.headrace_pack_codes(
            self._device.context, matrix, source, rows.data_ptr(), first, len(rows)
        )

    def _source_rows(self, packed: Packed) -> Tensor:
        """The row that each output is packed from. The padding repeats the last.

        Gated, a vector of gate rows alternates with a vector of up rows, so one tile has both.
        """
        rows = torch.arange(padded(packed.size), dtype=torch.int32).clamp(max=packed.size - 1)
        if not packed.gated:
            return rows
        gates = rows.view(-1, self._lanes)
        return torch.stack([gates, gates + packed.size], dim=1).flatten()


def _write_scales(targets: dict[str, Tensor], weight: Quantized, rows: Tensor) -> None:
    targets["scales"].copy_(weight.row_scales[rows])
    for name, of_groups in (("group_scales", weight.scales), ("zeros", weight.zeros)):
        if of_groups is not None:
            by_panel = of_groups.index_select(0, rows).view(len(targets[name]), -1, of_groups.shape[1])
            targets[name][:, : of_groups.shape[1]] = by_panel.transpose(1, 2)
    if weight.order is not None:
        targets["order"].fill_(weight.shape[1])[: len(weight.order)] = weight.order
