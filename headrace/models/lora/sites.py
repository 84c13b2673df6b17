"""Where adapters add to a model. Loading notes which modules each of its fused matrices was made of."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.lora import ExpertSites, Site, count_numbers, header_bytes
from headrace.ops.parts import Weights

_MOST_ALIGNMENT = 8


class Part(NamedTuple):
    """Some rows and columns of a module's matrix."""

    module: str  # its name in a bare text model
    shape: tuple[int, int]  # of the whole: outputs and inputs
    rows: Tensor
    columns: range
    num_experts: int = 0  # where the module is a stack of them
    rank_factor: int = 1  # 2 where it joins two modules, whose ranks add up

    @classmethod
    def whole(cls, module: str, outputs: int, inputs: int) -> "Part":
        return cls(module, (outputs, inputs), torch.arange(outputs), range(inputs))

    def take_rows(self, rows: Tensor | slice) -> "Part":
        return self._replace(rows=self.rows[rows])

    def take_columns(self, columns: slice) -> "Part":
        return self._replace(columns=self.columns[columns])


class Segment(NamedTuple):
    """A part, and which of a product's inputs and outputs it has."""

    part: Part
    input_start: int = 0
    output_start: int = 0
    is_transposed: bool = False  # the product takes the part's rows as its inputs

    @property
    def inputs(self) -> int:
        return len(self.part.rows if self.is_transposed else self.part.columns)

    @property
    def outputs(self) -> int:
        return len(self.part.columns if self.is_transposed else self.part.rows)


@dataclass(slots=True)
class Sites:
    most_rank: int
    segments: list[Segment] = field(default_factory=list)
    # By the `id` of what the back end loaded:
    of_matrices: dict[int, Site] = field(default_factory=dict)
    of_experts: dict[int, ExpertSites] = field(default_factory=dict)
    # These two may be one matrix.
    embedding: Site | None = None
    head: Site | None = None

    def add(self, *segments: Segment) -> Site:
        first = len(self.segments)
        self.segments += segments
        numbers = [(each.input_start, each.inputs, each.output_start, each.outputs) for each in segments]
        return Site(
            first_segment=first,
            num_segments=len(segments),
            most_inputs=max(each.inputs for each in segments),
            most_outputs=max(each.outputs for each in segments),
            most_rank=self.most_rank * max(each.part.rank_factor for each in segments),
            alignment=math.gcd(_MOST_ALIGNMENT, *(number for each in numbers for number in each)),
        )

    def add_stacked(self, matrix: Weights, parts: list[Part]) -> None:
        """A matrix that has the rows of these parts in turn. Neighbours from one module share a segment."""
        segments: list[Segment] = []
        for part in parts:
            last = segments[-1] if segments else None
            if last and last.part.module == part.module:
                joined = part._replace(rows=torch.cat([last.part.rows, part.rows]))
                segments[-1] = last._replace(part=joined)
            else:
                segments.append(Segment(part, output_start=last.output_start + last.outputs if last else 0))
        self.of_matrices[id(matrix)] = self.add(*segments)

    def most_bytes(self, dtype: torch.dtype) -> int:
        """Of an adapter that has the highest rank in every module."""
        numbers = sum(
            count_numbers(self.most_rank * each.part.rank_factor, each.inputs, each.outputs)
            * (each.part.num_experts or 1)
            for each in self.segments
        )
        return header_bytes(len(self.segments)) + numbers * dtype.itemsize
