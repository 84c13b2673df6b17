"""The definition of what adapters add to a product."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.lora import SEGMENT, Site, read_factors


class RowAdapters(NamedTuple):
    table: Tensor  # `SlotTable.adapters`
    of_rows: Tensor  # each row's adapter, counted from 1, or 0
    dtype: torch.dtype

    def take(self, rows: Tensor) -> "RowAdapters":
        return self._replace(of_rows=self.of_rows[rows])

    def add(self, out: Tensor, x: Tensor, site: Site, expert: int = 0) -> Tensor:
        """In place. Token ids in `x` stand for rows that have a one there, as an embedding's inputs do."""
        for number in filter(None, self.of_rows.unique().tolist()):
            words, rows = self.table[number - 1], (self.of_rows == number).nonzero()[:, 0]
            header = words[: (site.first_segment + site.num_segments) * SEGMENT.itemsize // 4]
            for segment in header.cpu().numpy().view(SEGMENT)[site.first_segment :]:
                _, rank, input_start, inputs, output_start, outputs = segment.tolist()
                if not rank:
                    continue
                shrink, expand = read_factors(words.view(self.dtype), segment, expert)
                if x.is_floating_point():
                    narrow = x[rows, input_start : input_start + inputs] @ shrink.T
                else:
                    narrow = shrink.T[x[rows]]
                out[rows, output_start : output_start + outputs] += narrow @ expand
        return out
