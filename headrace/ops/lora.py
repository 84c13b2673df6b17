"""How a LoRA adapter lies on a device: one row of `SlotTable.adapters`, so that one copy loads it.

A site is a matrix product that adapters can add to. Its segments are the parts that were modules of their
own in training, such as the queries in [queries | keys | values]. For each segment, an adapter adds
`expand @ (shrink @ inputs)` to the outputs.

The row begins with a `SEGMENT` for each of the model's segments. The factors follow, in the back end's
`adapter_dtype`. For each expert, if the site has experts, a segment has:

    shrink  [rank, inputs]             both padded with zeros to a multiple of STRIP
    expand  [outputs / STRIP, rank, STRIP]
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

STRIP = 64
RANK_STEP = 4  # a rank is padded to a multiple of this

# csrc/lora.h mirrors it.
SEGMENT = np.dtype(
    [
        ("offset", np.int32),  # of its factors in the row, in strips
        ("rank", np.int32),  # 0, as all else is, where the adapter leaves the module alone
        ("input_start", np.int32),
        ("inputs", np.int32),
        ("output_start", np.int32),
        ("outputs", np.int32),
    ]
)


class Site(NamedTuple):
    """What is the same for every adapter."""

    first_segment: int
    num_segments: int
    most_inputs: int  # of one segment
    most_outputs: int
    most_rank: int
    alignment: int  # a power of two up to 8 that divides every segment's starts and sizes


class ExpertSites(NamedTuple):
    gate_up: Site
    down: Site


class Factors(NamedTuple):
    """Of one segment. Without experts, the first axis has one entry."""

    shrink: Tensor  # [experts, rank, inputs]
    expand: Tensor  # [experts, rank, outputs], with the adapter's scale in it


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def header_bytes(num_segments: int) -> int:
    return round_up(num_segments * SEGMENT.itemsize, 4 * STRIP)


def count_numbers(rank: int, inputs: int, outputs: int) -> int:
    """That one expert's factors take."""
    return round_up(rank, RANK_STEP) * (round_up(inputs, STRIP) + round_up(outputs, STRIP))


def pack_factors(factors: Factors) -> Tensor:
    more_ranks = -factors.shrink.shape[1] % RANK_STEP
    shrink, expand = (pad(each, (0, -each.shape[2] % STRIP, 0, more_ranks)) for each in factors)
    strips = expand.unflatten(2, (-1, STRIP)).transpose(1, 2)
    return torch.cat([shrink.flatten(1), strips.flatten(1)], dim=1).flatten()


def read_factors(numbers: Tensor, segment: np.void, expert: int) -> tuple[Tensor, Tensor]:
    """[rank, inputs] and [rank, outputs]. `numbers` is an adapter's row, in its dtype."""
    offset, rank, _, inputs, _, outputs = segment.tolist()
    size, shrink_size = count_numbers(rank, inputs, outputs), rank * round_up(inputs, STRIP)
    own = numbers[offset * STRIP + expert * size :][:size]
    expand = own[shrink_size:].view(-1, rank, STRIP).transpose(0, 1).flatten(1)
    return own[:shrink_size].view(rank, -1)[:, :inputs], expand[:, :outputs]
