"""How a quantized matrix lies on a GPU. It is still a `Quantized`, so the reference can read it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.ops.cuda import hardware
from headrace.ops.quantized import LEAST_GROUP, Code, Quantized, pack

_SPAN = 64  # rows are padded to a multiple of so many columns
_LARGEST_NARROW_GROUP = 32
_WEIGHTS_AT_A_TIME = 1 << 24
INPUT_GROUP = 128  # so many rounded inputs share a scale, where the weights have groups


class Format(NamedTuple):
    """What a kernel is compiled for."""

    code: int
    bits: int
    num_columns: int
    num_inputs: int  # that the kernel may read of a row
    group_size: int
    num_groups: int
    has_zeros: bool


@dataclass(frozen=True, slots=True, eq=False)
class Packed(Quantized):
    """Codes are interleaved: 16 halfwords hold 32 or 64 columns, and field j of the ith is column 16j + i.

    The tensor cores take two neighbouring columns in a register. Here one shift and one mask of two
    neighbouring halfwords give them, in the thread that needs them.

    A thread's asynchronous copy moves at least four bytes. So scales are float32, unless groups are small,
    and with `has_zeros` the lowest byte of each is its group's zero.
    """

    has_zeros: bool = False

    def unpacked(self) -> Tensor:
        fields: Tensor = Quantized.unpacked(self).unflatten(-1, (-1, LEAST_GROUP, 16 // self.code.bits))
        return fields.transpose(-1, -2).flatten(-3)

    def dequantize(self) -> Tensor:
        if not self.has_zeros:
            return Quantized.dequantize(self)
        assert self.scales is not None
        words = self.scales.view(torch.int32)
        scales, zeros = (words & ~0xFF).view(torch.float32), words.to(torch.int8)
        return Quantized.dequantize(replace(self, scales=scales, zeros=zeros))

    @property
    def format(self) -> Format:
        num_inputs = self.num_inputs if self.order is None else self.num_columns
        groups = (0, 0) if self.scales is None else (self.group_size, self.scales.shape[-1])
        return Format(self.code.value, self.code.bits, self.num_columns, num_inputs, *groups, self.has_zeros)

    @property
    def operands(self) -> tuple[Tensor, Tensor | None, Tensor]:
        """For a kernel. FP8 is passed as bytes, since before sm_89 there is no such type."""
        is_fp8 = self.scales is not None and self.scales.itemsize == 1
        return self.codes, self.scales.view(torch.uint8) if is_fp8 else self.scales, self.row_scales  # type: ignore[union-attr]


def allocate(like: Quantized, device: torch.device, *count: int) -> Packed:
    """For one such matrix, or for `count` of them."""
    row = _convert(like[:1])
    if like.code == Code.FP8 and not hardware.describe(device).multiplies_fp8:
        row = replace(row, rounds_inputs=False)
    tensors = {}
    for name, each in row.tensors().items():
        shape = each.shape if name == "order" else (len(like), *each.shape[1:])
        tensors[name] = each.new_empty(*count, *shape, device=device)
    return replace(row, **tensors)  # type: ignore[arg-type]


def write(target: Quantized, weight: Quantized) -> None:
    """Some rows at a time, so that it needs little spare memory."""
    num_rows = max(_WEIGHTS_AT_A_TIME // weight.num_columns, 1)
    for start in range(0, len(weight), num_rows):
        rows = slice(start, start + num_rows)
        part = _convert(weight[rows].map(lambda each: each.to(target.codes.device)))
        for name, tensor in target[rows].tensors().items():
            tensor.copy_(getattr(part, name))


def _convert(weight: Quantized) -> Packed:
    code, num_inputs, padding = weight.code, weight.shape[1], -weight.num_columns % _SPAN
    fields = pad(weight.unpacked(), (0, padding)).unflatten(1, (-1, 16 // code.bits, LEAST_GROUP))
    codes = fields.transpose(2, 3).flatten(1)
    order = None if weight.order is None else pad(weight.order, (0, padding), value=num_inputs)
    # The 8-bit tensor cores take the codes as they are, and a step of theirs has one scale.
    is_plain = weight.zeros is None and order is None and weight.group_size % INPUT_GROUP == 0
    return Packed(
        code,
        pack(codes, code),
        weight.row_scales,
        scales=_convert_scales(weight, codes.shape[1]),
        group_size=weight.group_size,
        order=order,
        num_inputs=num_inputs,
        rounds_inputs=weight.rounds_inputs and code.bits == 8 and is_plain,
        has_zeros=weight.zeros is not None,
    )


def _convert_scales(weight: Quantized, num_columns: int) -> Tensor | None:
    if weight.scales is None:
        return None
    padding = 0, -(-num_columns // weight.group_size) - weight.scales.shape[1]
    scales = pad(weight.scales.float(), padding)
    if weight.zeros is not None:
        return (scales.view(torch.int32) & ~0xFF | pad(weight.zeros, padding).int() & 0xFF).view(
            torch.float32
        )
    return scales if weight.group_size > _LARGEST_NARROW_GROUP else scales.to(weight.scales.dtype)
