"""A batch's embeddings and rotary places, where the kernels of a graph can find them."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.batch import Batch
from headrace.ops.cuda.rows import locate, tile_rows
from headrace.ops.torch_device import TorchDevice


class Images:
    """The embeddings are passed by their address, so that no room is kept for them."""

    def __init__(self, device: TorchDevice, max_rows: int) -> None:
        self._device = device
        self.places = device.zeros(max_rows, 3).fill_(-1)  # -1 for a row that is not placed
        self._sources = device.zeros(max_rows).fill_(-1)  # each row's row of the embeddings, or -1
        self._header = device.zeros(4).view(torch.int64)  # their address, and their width
        self._embeddings: Tensor | None = None
        self._has_mrope = False

    def write(self, batch: Batch) -> None:
        """Does nothing from one batch of text to the next."""
        device = self._device
        if self._has_mrope:
            self.places.fill_(-1)
        self._has_mrope = batch.mrope_positions is not None
        if batch.mrope_positions is not None:
            places = np.full((batch.num_rows, 3), -1, np.int32)
            places[batch.mrope_rows] = batch.mrope_positions
            device.write(self.places.view(-1), places.ravel())

        if self._embeddings is not None:
            self._sources.fill_(-1)
            self._embeddings = None  # the device runs in order, so their memory may be used again
        if (given := batch.embeddings) is not None:
            self._embeddings = (device.upload(given.numpy()) if given.is_cpu else given).contiguous()
            sources = np.full(batch.num_rows, -1, np.int32)
            sources[batch.embedded_rows] = np.arange(len(given))
            device.write(self._sources, sources)
            header = np.array([self._embeddings.data_ptr(), given.shape[1]], np.int64)
            device.write(self._header.view(torch.int32), header.view(np.int32))

    def insert(self, residual: Tensor, part: int) -> None:
        grid, tile = tile_rows(*residual.shape)
        _insert[grid](residual, self._sources, self._header, len(residual), part, **tile)


@triton.jit(do_not_specialize=["num_rows", "part"])
def _insert(
    residual: tl.tensor,
    sources: tl.tensor,
    header: tl.tensor,
    num_rows: tl.tensor,
    part: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = locate(ROWS, COLUMNS)
    embeddings, width = tl.load(header).to(tl.pointer_type(tl.float32)), tl.load(header + 1)
    source = tl.load(sources + row, row < num_rows, -1)
    at, given_column = residual + row * SIZE + column, part * SIZE + column
    is_given = (source >= 0) & (column < SIZE) & (given_column < width)
    given = tl.load(embeddings + source * width + given_column, is_given, 0.0)
    before = tl.load(at, is_given & (given_column >= SIZE), 0.0)
    tl.store(at, (before.to(tl.float32) + given).to(before.dtype), is_given)
