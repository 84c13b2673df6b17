"""A batch as the kernels read it: one array of integers, which reaches the device in one copy."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.ops.batch import Batch
from headrace.protocol.blocks import BLOCK_SIZE


class Layout(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    slots: Tensor  # where each row's keys and values go in the cache, or -1
    tiles: Tensor  # three numbers for each: first row, rows, offset into `blocks`
    output_rows: Tensor
    blocks: Tensor
    longest: int  # no context is longer


class Flat(NamedTuple):
    numbers: Any  # int32, in numpy
    sizes: list[int]  # of each of the layout's tensors
    longest: int

    def layout(self, on_device: Tensor) -> Layout:
        starts = accumulate(map(_aligned, self.sizes), initial=0)
        parts = (on_device[start : start + size] for start, size in zip(starts, self.sizes, strict=False))
        return Layout._make([*parts, self.longest])


def upload(values: Any, device: torch.device) -> Tensor:
    """From a numpy array, without waiting for the device."""
    return staged(values, device).to(device, non_blocking=True)


def staged(values: Any, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def flatten(batch: Batch, tile_rows: int, padded_rows: int = 0) -> Flat:
    """A padding row stores nothing, and is a tile without rows."""
    start, count, first_unwritten, offset = np.array(batch.segments, np.int64).reshape(-1, 4).T
    run = np.repeat(np.arange(len(count)), count)
    place = np.arange(len(run)) - (count.cumsum() - count)[run]
    positions, blocks = start[run] + place, np.array(batch.blocks, np.int64)
    slots = blocks[offset[run] + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    slots[positions < first_unwritten[run]] = -1
    first = np.flatnonzero(place % tile_rows == 0)
    tiles = np.stack([first, np.minimum(count[run] - place, tile_rows)[first], offset[run][first]], axis=1)

    padding = [0] * max(padded_rows - len(run), 0)
    parts: list[Any] = [
        np.append(batch.token_ids, padding),
        np.append(positions, padding),
        np.append(slots, [-1] * len(padding)),
        np.append(tiles, 3 * padding),
        np.append(batch.output_rows, padding),
        blocks,
    ]
    sizes = list(map(len, parts))
    numbers = np.zeros(sum(map(_aligned, sizes)), np.int32)
    for at, part in zip(accumulate(map(_aligned, sizes), initial=0), parts, strict=False):
        numbers[at : at + len(part)] = part
    return Flat(numbers, sizes, int(positions.max(initial=0)) + 1)


def _aligned(size: int) -> int:
    """Triton compiles a kernel anew for each alignment of its pointers."""
    return -(-size // 4) * 4
