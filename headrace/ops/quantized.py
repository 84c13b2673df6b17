"""A quantized matrix, in the one form that every weight format is read into and every back end takes."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from itertools import groupby

import torch
from torch import Tensor

LEAST_GROUP = 16  # a group's size is a multiple of this
_FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_ROW_TENSORS = ("codes", "row_scales", "scales", "zeros")


class Code(IntEnum):
    """What the bits of one weight mean."""

    INT8 = 0  # two's complement
    FP8 = 1  # E4M3
    INT4 = 2  # the bits, less 8
    FP4 = 3  # E2M1

    @property
    def bits(self) -> int:
        return 8 if self <= Code.FP8 else 4


@dataclass(frozen=True, slots=True, eq=False)
class Quantized:
    """Column k of row n is (value of its code - zeros[n, g]) * scales[n, g] * row_scales[n], in group g.

    Every row has its own scales, whatever the checkpoint shared, so rows can be taken and stacked freely.
    As a tensor does, it has a length, a `shape` and indexes. A stack of experts has a further, first axis.
    """

    code: Code
    codes: Tensor  # uint8 [outputs, columns], or two columns to a byte, the first in the low bits
    row_scales: Tensor  # float32 [outputs]
    # [outputs, groups], in float32, float16, bfloat16 or float8_e4m3fn. They may be negative.
    scales: Tensor | None = None
    zeros: Tensor | None = None  # int8 [outputs, groups]; only beside `scales`, for the integer codes
    group_size: int = 0  # in columns; the last group may have fewer
    # int32 [columns]: the input that each column multiplies, where a group's inputs are not neighbours.
    order: Tensor | None = None
    # If not 0, and below the number of columns: the others only fill a group or a byte, and the inputs
    # that they meet must be zero. With an `order`, they name the input `num_inputs`.
    num_inputs: int = 0
    rounds_inputs: bool = False  # it was made for activations in its own code, such as W8A8

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def num_columns(self) -> int:
        return self.codes.shape[-1] * 8 // self.code.bits

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.num_inputs or self.num_columns

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors().values())

    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name in (*_ROW_TENSORS, "order") if (each := getattr(self, name)) is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        return self._with({name: change(each) for name, each in self.tensors().items()})

    def __getitem__(self, index: int | slice | Tensor) -> "Quantized":
        """Some rows of a matrix, or one expert of a stack."""
        if self.codes.dim() == 3:
            return self.map(lambda each: each[index])
        return self._with({name: each[index] for name, each in self.tensors().items() if name != "order"})

    def take_inputs(self, inputs: slice) -> "Quantized":
        """A rank's share of them."""
        start, stop, _ = inputs.indices(self.shape[-1])
        if (start, stop) == (0, self.shape[-1]):
            return self
        size, per_byte = self.group_size or 1, 8 // self.code.bits
        if self.order is None and start % size == start % per_byte == stop % per_byte == 0:
            groups = slice(start // size, -(-stop // size))
            spans = {"codes": slice(start // per_byte, stop // per_byte), "scales": groups, "zeros": groups}
            parts = {name: each[:, spans[name]] for name, each in self.tensors().items() if name in spans}
            return replace(self._with(parts), num_inputs=stop - start).map(Tensor.contiguous)
        codes, columns = self.unpacked(), torch.arange(start, stop, device=self.codes.device)
        if self.order is not None:
            columns = self.order.argsort(stable=True)[start:stop]
        if self.scales is None:
            return replace(
                self, codes=pack(_take_columns(codes, columns), self.code), num_inputs=stop - start
            )
        return self.regroup(_take_columns(codes, columns), columns // self.group_size)

    def regroup(self, codes: Tensor, groups: Tensor) -> "Quantized":
        """With other `codes`, a byte for each input. `groups` says which of these scales each takes."""
        assert self.scales is not None
        groups, order = groups.long().sort(stable=True)
        numbers, counts = groups.unique_consecutive(return_counts=True)
        size = _group_size(counts.tolist(), self.group_size)
        pieces = -(-counts // size)
        kept = numbers.repeat_interleave(pieces)
        scales, zeros = self.scales[:, kept], None if self.zeros is None else self.zeros[:, kept]
        result = replace(self, scales=scales, zeros=zeros, group_size=size, num_inputs=len(order))

        fillers = pieces * size - counts
        places = torch.arange(len(order), device=order.device)
        places += (fillers.cumsum(0) - fillers).repeat_interleave(counts)
        if places.equal(order):
            return replace(result, codes=pack(codes, self.code), order=None)
        num_columns = int(places[-1]) + 1
        num_columns += num_columns % (8 // self.code.bits)  # the last group fills only its last byte
        inputs = order.new_full((num_columns,), len(order)).index_copy(0, places, order)
        spread = _take_columns(codes, inputs.clamp(max=len(order) - 1))  # a filler's code does not matter
        return replace(result, codes=pack(spread, self.code), order=inputs.int())

    def unpacked(self) -> Tensor:
        """A byte for each column's code."""
        if self.code.bits == 8:
            return self.codes
        return torch.stack([self.codes & 15, self.codes >> 4], dim=-1).flatten(-2)

    def dequantize(self) -> Tensor:
        """float32 [outputs, inputs]"""
        values = code_values(self.code, self.codes.device)[self.unpacked().int()]

        def by_column(of_groups: Tensor) -> Tensor:
            return of_groups.float().repeat_interleave(self.group_size, dim=1)[:, : values.shape[1]]

        if self.zeros is not None:
            values -= by_column(self.zeros)
        if self.scales is not None:
            values *= by_column(self.scales)
        values *= self.row_scales[:, None]
        if self.order is not None:
            values = values[:, self.order.argsort()]
        return values[:, : self.shape[-1]]

    def _with(self, tensors: dict[str, Tensor]) -> "Quantized":
        return replace(self, **tensors)  # type: ignore[arg-type]


Weight = Tensor | Quantized  # [outputs, inputs]


@cache
def code_values(code: Code, device: torch.device) -> Tensor:
    """float32, by the code's bits."""
    every_byte = torch.arange(256, dtype=torch.uint8)
    values = {
        Code.INT8: every_byte.view(torch.int8),
        Code.FP8: every_byte.view(torch.float8_e4m3fn),
        Code.INT4: torch.arange(-8, 8),
        Code.FP4: torch.tensor([*_FP4_SIZES, *(-size for size in _FP4_SIZES)]),
    }
    return values[code].to(device, torch.float32)


def pack(codes: Tensor, code: Code) -> Tensor:
    """From a byte for each column."""
    if code.bits == 8:
        return codes.contiguous()
    codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | codes[..., 1::2] << 4


def dense(weight: Weight) -> Tensor:
    return weight.dequantize() if isinstance(weight, Quantized) else weight


def copy_row(weight: Weight, source: int, target: int) -> None:
    """In place."""
    tensors = [weight] if isinstance(weight, Tensor) else [getattr(weight, name) for name in _ROW_TENSORS]
    for each in tensors:
        if each is not None:
            each[target] = each[source]


def layout(weight: Weight) -> Hashable:
    """Equal for matrices that one kernel can multiply as one, whatever their rows and their `order` hold."""
    if isinstance(weight, Tensor):
        return None
    kinds = tuple((name, each.dtype) for name, each in weight.tensors().items())
    return weight.code, kinds, weight.group_size, weight.num_columns, weight.rounds_inputs


def stack(weights: Sequence[Weight]) -> list[Weight]:
    """Their rows in turn, in as few matrices as their formats allow."""
    return [_concatenate(list(alike)) for _, alike in groupby(weights, _stacking_key)]


def _stacking_key(weight: Weight) -> Hashable:
    order = weight.order if isinstance(weight, Quantized) else None
    return layout(weight), None if order is None else tuple(order.tolist())


def _concatenate(weights: list[Weight]) -> Weight:
    first = weights[0]
    if len(weights) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat([dense(each) for each in weights])
    names = (name for name in first.tensors() if name != "order")
    return first._with({name: torch.cat([getattr(each, name) for each in weights]) for name in names})


def _take_columns(codes: Tensor, columns: Tensor) -> Tensor:
    return codes.gather(1, columns.expand(len(codes), -1))  # several times as fast as indexing


def _group_size(counts: list[int], largest: int) -> int:
    """For groups of so many columns, which are cut into pieces of this size and filled up."""
    if len(counts) == 1:
        return largest
    whole = math.gcd(largest, *counts[:-1])
    return whole if whole % LEAST_GROUP == 0 else LEAST_GROUP
