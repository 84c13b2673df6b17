"""The Triton attention, in the shape in which the transformers adapter uses `PagedAttention`."""

import numpy as np
import torch
from torch import Tensor

from headrace.ops.batch import Batch
from headrace.ops.cuda import attention
from headrace.ops.cuda.layout import Layout, flatten, upload
from headrace.ops.paged import Cache


class TritonAttention:
    def __init__(self, batch: Batch, device: torch.device) -> None:
        self._batch, self._device = batch, device
        self._layouts: dict[int, Layout] = {}  # by the heads in a group, which may differ between layers
        flat = flatten(batch, 1)
        on_host = flat.layout(torch.from_numpy(flat.numbers).long())
        rows = np.flatnonzero(on_host.slots.numpy() >= 0)
        self._rows, self._slots = upload(rows, device), upload(on_host.slots.numpy()[rows], device)
        self.positions = upload(on_host.positions.numpy(), device)

    def store(self, cache: Cache, keys: Tensor, values: Tensor) -> None:
        for part, rows in zip(cache, (keys, values), strict=True):
            part[self._slots] = rows[self._rows].to(part.dtype)

    def attend(self, queries: Tensor, cache: Cache, scale: float, window: int, cap: float) -> Tensor:
        if (group := queries.shape[1] // cache.keys.shape[1]) not in self._layouts:
            flat = flatten(self._batch, attention.tile_rows(group))
            self._layouts[group] = flat.layout(upload(flat.numbers, self._device))
        out = attention.attend(queries.to(cache.keys.dtype), cache, self._layouts[group], scale, window, cap)
        return out.to(queries.dtype)
