"""Pads a batch to one of a few shapes, so that a CUDA graph for each shape can run every step."""

import gc
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import torch

# Up to so many rows, shapes are so far apart. Below 256 rows, a step mostly waits for its weights.
_SPACINGS = ((64, 16), (256, 32), (512, 64), (2048, 128), (4096, 256))
_WIDEST_SPACING = 512


class Shape(NamedTuple):
    num_rows: int
    num_outputs: int


def list_shapes(max_rows: int, num_slots: int) -> list[Shape]:
    """Ascending. Most steps want an output for each slot at most; drafts and scoring may want every row's."""
    sizes = [1]
    while (size := sizes[-1]) < max_rows:
        spacing = next((spacing for below, spacing in _SPACINGS if size < below), _WIDEST_SPACING)
        sizes.append(min(size + min(size, spacing), max_rows))
    few = sizes[bisect_left(sizes, min(num_slots, max_rows))]
    return sorted({Shape(size, outputs) for size in sizes for outputs in (min(few, size), size)})


def choose_shape(shapes: list[Shape], num_rows: int, num_outputs: int) -> Shape:
    at = bisect_left(shapes, (num_rows, 0))
    return shapes[at] if num_outputs <= shapes[at].num_outputs else shapes[at + 1]


class Workspace:
    """Memory that passes share, since they run one at a time: their graphs' pool, and their results."""

    def __init__(self) -> None:
        self.results: dict[int, torch.Tensor] = {}  # by their width
        self._first: torch.cuda.CUDAGraph | None = None  # a pool lasts only as long as one of its graphs

    def capture(self, run: Callable[[Shape], None], shapes: list[Shape]) -> dict[Shape, torch.cuda.CUDAGraph]:
        """`run` must leave its result outside the pool."""
        for shape in reversed(shapes):
            run(shape)  # compiles and loads kernels, and connects the ranks, which a capture cannot
        gc.collect()  # an old graph that is freed during a capture would break it
        graphs = {}
        for shape in reversed(shapes):  # so that the smaller reuse the memory of the larger
            graphs[shape] = torch.cuda.CUDAGraph()
            pool = self._first.pool() if self._first else None
            # Other threads, such as NCCL's watchdog, may go on calling CUDA.
            with torch.cuda.graph(graphs[shape], pool, capture_error_mode="thread_local"):
                run(shape)
            self._first = self._first or graphs[shape]
        return graphs
