"""Lists attention's work for a pass, on the device.

A tile is a few rows of one run, over a range of its context. A long run has rows enough to fill the GPU, so
each of its tiles covers all that its rows see. A short run (decoding, drafts) gets a tile for each split that
it sees, and these leave partial sums. Split i starts at position 128 * i * (i + 1), whatever the batch.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.layout import Runs
from headrace.ops.cuda.runs import find_run, span, sum_before
from headrace.ops.table import MAX_DRAFTS

# The fields of a tile. PARTIAL_ROW is where its first row's partial sums go, or -1.
TILE_SLOT, FIRST_ROW, NUM_ROWS, FIRST_POSITION, FIRST_SPLIT, END_SPLIT, PARTIAL_ROW, TILE_WIDTH = map(
    tl.constexpr, range(8)
)
# The fields of a row that has partial sums: its row in the pass, and the splits that it sees, if any.
MERGED_ROW, MERGED_FIRST_SPLIT, MERGED_END_SPLIT, MERGED_WIDTH = map(tl.constexpr, range(4))
_SHORT_RUN = tl.constexpr(MAX_DRAFTS + 1)
_SPLIT_UNIT = tl.constexpr(128)
_UNSPLIT_WINDOW = 256  # up to here, a merge would cost more than the splits gain


class Tiles(NamedTuple):
    tiles: Tensor  # [room, TILE_WIDTH]
    num_tiles: Tensor  # how many are in use


class Work(NamedTuple):
    short: Tiles
    long: Tiles | None  # None if the pass is too small for a long run
    partial_rows: Tensor | None  # [room, MERGED_WIDTH]; None under a window that is not worth splitting
    max_splits: int  # that a run sees. Split i leaves its sums at i modulo this


def list_work(
    runs: Runs, num_rows: int, longest: int, window: int, short_tile_rows: int, long_tile_rows: int
) -> Work:
    """For at most `num_rows` rows, in contexts of at most `longest`."""
    new_empty, num_runs = runs.counts.new_empty, len(runs.counts)
    max_splits, max_short_rows, partial_rows = 1, num_rows, None
    if window > _UNSPLIT_WINDOW:
        max_splits = min(_most_splits(longest), _most_splits(window + _SHORT_RUN.value) + 1)
        max_short_rows = min(num_rows, 2 * num_runs)
        partial_rows = new_empty(max_short_rows, MERGED_WIDTH.value)

    def list_tiles(room: int, tile_rows: int, is_short: bool) -> Tiles:
        tiles = Tiles(new_empty(room, TILE_WIDTH.value), new_empty(1))
        _list_tiles[(triton.cdiv(room, span(runs.counts)),)](
            *(runs.slots, runs.first_rows, runs.counts, runs.starts, *tiles),
            *(partial_rows if is_short else None, max_short_rows, tile_rows, window),
            IS_SHORT=is_short,
            RUNS=num_runs,
            SPAN=span(runs.counts),
        )
        return tiles

    short, long = list_tiles(max_short_rows * max_splits, short_tile_rows, is_short=True), None
    if num_rows > _SHORT_RUN.value:
        room = num_rows // long_tile_rows + min(num_rows // 2, num_runs)
        long = list_tiles(room, long_tile_rows, is_short=False)
    return Work(short, long, partial_rows, max_splits)


def _most_splits(length: int) -> int:
    return math.isqrt(length // _SPLIT_UNIT.value) + 1


@triton.jit
def split_start(split: tl.tensor) -> tl.tensor:
    return split * (split + 1) * _SPLIT_UNIT


@triton.jit
def _count_splits(length: tl.tensor) -> tl.tensor:
    """The root may round either way: near a square, both give the same count."""
    root = tl.sqrt(length.to(tl.float32) / _SPLIT_UNIT).to(tl.int32)
    return root + (split_start(root) < length).to(tl.int32)


@triton.jit
def _seen_splits(start: tl.tensor, count: tl.tensor, window: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range of splits that `count` rows from position `start` see."""
    return _count_splits(tl.maximum(start + 1 - window, 0) + 1) - 1, _count_splits(start + count)


@triton.jit(do_not_specialize=["max_short_rows", "tile_rows", "window"])
def _list_tiles(
    run_slots: tl.tensor,
    run_first_rows: tl.tensor,
    run_counts: tl.tensor,
    run_starts: tl.tensor,
    tiles: tl.tensor,
    num_tiles: tl.tensor,
    partial_rows: tl.tensor,  # None for tiles that are not split
    max_short_rows: tl.tensor,
    tile_rows: tl.tensor,
    window: tl.tensor,
    IS_SHORT: tl.constexpr,
    RUNS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    counts = tl.load(run_counts + tl.arange(0, RUNS))
    # Where the partial sums of all short runs would not fit, those of the single rows do.
    all_fit = tl.sum(tl.where(counts <= _SHORT_RUN, counts, 0)) <= max_short_rows
    short_counts = tl.where(counts <= tl.where(all_fit, _SHORT_RUN, 1), counts, 0)
    sizes = ((short_counts if IS_SHORT else counts - short_counts) + tile_rows - 1) // tile_rows
    if partial_rows is not None:
        first_splits, end_splits = _seen_splits(tl.load(run_starts + tl.arange(0, RUNS)), counts, window)
        sizes *= end_splits - first_splits
    if tl.program_id(0) == 0:
        tl.store(num_tiles, tl.sum(sizes))

    item = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    run, index, is_live = find_run(sizes, item)
    tile, count, start = tiles + item * TILE_WIDTH, tl.load(run_counts + run), tl.load(run_starts + run)
    row_tiles = tl.maximum((count + tile_rows - 1) // tile_rows, 1)
    skipped = index % row_tiles * tile_rows
    num_rows = tl.minimum(count - skipped, tile_rows)
    tl.store(tile + TILE_SLOT, tl.load(run_slots + run), is_live)
    tl.store(tile + FIRST_ROW, tl.load(run_first_rows + run) + skipped, is_live)
    tl.store(tile + NUM_ROWS, num_rows, is_live)
    tl.store(tile + FIRST_POSITION, start + skipped, is_live)
    if partial_rows is None:
        first_split, end_split = _seen_splits(start + skipped, num_rows, window)
        tl.store(tile + FIRST_SPLIT, first_split, is_live)
        tl.store(tile + END_SPLIT, end_split, is_live)
        tl.store(tile + PARTIAL_ROW, -1, is_live)
    else:
        split = _seen_splits(start, count, window)[0] + index // row_tiles
        tl.store(tile + FIRST_SPLIT, split, is_live)
        tl.store(tile + END_SPLIT, split + 1, is_live)
        tl.store(tile + PARTIAL_ROW, sum_before(short_counts, run) + skipped, is_live)

        run, index, is_live = find_run(short_counts, item)
        first_split, end_split = _seen_splits(tl.load(run_starts + run) + index, 1, window)
        entry, exists = partial_rows + item * MERGED_WIDTH, item < max_short_rows
        tl.store(entry + MERGED_ROW, tl.load(run_first_rows + run) + index, exists)
        tl.store(entry + MERGED_FIRST_SPLIT, first_split, exists)
        tl.store(entry + MERGED_END_SPLIT, tl.where(is_live, end_split, first_split), exists)
