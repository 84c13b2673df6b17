"""What LoRA adapters add to a product, as two grouped products. `ops/lora.py` has an adapter's layout.

Rows come in lists, one for each adapter, and a tile is some rows of one list. For experts, the lists are the
router's, so their items are pairs, and a tile goes through the adapters that its pairs have.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops import lora
from headrace.ops.cuda.routing import COUNT_STRIDE, Choices
from headrace.ops.lora import Site

_STRIP = tl.constexpr(lora.STRIP)
_SEGMENT_WIDTH = tl.constexpr(lora.SEGMENT.itemsize // 4)
_ROWS = tl.constexpr(16)
_RANKS = tl.constexpr(16)
_STEP, _COLUMNS = 128, 128
_MOST_SPLITS = 8  # of the inputs. With few rows, only they give the GPU enough programs
_MOST_FEW_ROWS = 512


class Lists(NamedTuple):
    items: Tensor  # [lists, rows], valid up to each list's count
    counts: Tensor  # [lists, COUNT_STRIDE], in the first column
    top_k: int = 0  # where the lists are experts'


class RowAdapters:
    """For the rows of one layout. `of_rows` has each one's adapter, counted from 1, or 0."""

    def __init__(self, table: Tensor, of_rows: Tensor, dtype: torch.dtype, repeatable: bool) -> None:
        self._table, self._of_rows, self._dtype = table, of_rows, dtype
        self._is_split = repeatable or len(of_rows) <= _MOST_FEW_ROWS
        count, num_rows = len(table), len(of_rows)
        self._lists = Lists(of_rows.new_empty(count, num_rows), of_rows.new_empty(count, COUNT_STRIDE.value))
        _list_rows[(count,)](of_rows, self._lists.items, self._lists.counts, num_rows, SPAN=1024)

    def add(self, out: Tensor, x: Tensor, site: Site, choices: Choices | None = None) -> Tensor:
        """In place. `x` may be token ids. With `choices`, `out` has a row for each pair, and `x` may too."""
        lists = Lists(choices.pairs, choices.counts, choices.weights.shape[1]) if choices else self._lists
        num_items, num_lists = len(out), len(lists.items)
        num_tiles = min(num_items, num_lists + num_items // _ROWS.value)
        steps = triton.cdiv(site.most_inputs, _STEP) if x.is_floating_point() else 1
        span = max(triton.cdiv(steps, _MOST_SPLITS), 2) if self._is_split else steps
        num_splits, most_rank = triton.cdiv(steps, span), lora.round_up(site.most_rank, _RANKS.value)
        narrow = out.new_empty(num_splits, site.num_segments, num_items, most_rank, dtype=torch.float32)

        adapters = self._table, self._table.view(self._dtype), self._of_rows
        shared = narrow, *adapters, lists.items, lists.counts, site.first_segment, len(self._of_rows)
        constants = {
            "ADAPTER_WORDS": self._table.stride(0),
            "SEGMENTS": site.num_segments,
            "MOST_RANK": most_rank,
            "ALIGNMENT": site.alignment,
            "LISTS": num_lists,
            "TOP_K": lists.top_k,
        }
        _shrink[num_tiles, site.num_segments, num_splits](
            *(x, *shared),
            X_STRIDE=x.stride(0),
            ITEMS_PER_ROW=num_items // len(x),
            SPAN=span * _STEP,
            STEP=_STEP,
            **constants,
        )
        _expand[num_tiles, site.num_segments, triton.cdiv(site.most_outputs, _COLUMNS)](
            out, *shared, OUT_STRIDE=out.stride(0), SPLITS=num_splits, COLUMNS=_COLUMNS, **constants
        )
        return out


@triton.jit(do_not_specialize=["num_rows"])
def _list_rows(
    of_rows: tl.tensor, items: tl.tensor, counts: tl.tensor, num_rows: tl.tensor, SPAN: tl.constexpr
) -> None:
    number, count = tl.program_id(0), 0
    for start in range(0, num_rows, SPAN):
        row = start + tl.arange(0, SPAN)
        is_own = (tl.load(of_rows + row, row < num_rows, 0) == number + 1).to(tl.int32)
        tl.store(items + number * num_rows + count + tl.cumsum(is_own, 0) - 1, row, is_own > 0)
        count += tl.sum(is_own)
    tl.store(counts + number * COUNT_STRIDE, count)


@triton.jit
def _find_tile(
    of_rows: tl.tensor,
    items: tl.tensor,
    counts: tl.tensor,
    num_rows: tl.tensor,
    LISTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, its items, and their adapters. An item that does not exist has none."""
    lane, tile = tl.arange(0, triton.next_power_of_2(LISTS)), tl.program_id(0)
    ends = tl.cumsum(tl.cdiv(tl.load(counts + lane * COUNT_STRIDE, lane < LISTS, 0), _ROWS), 0)
    number = tl.sum((ends <= tile).to(tl.int32))
    place = (tile - tl.max(tl.where(ends <= tile, ends, 0))) * _ROWS + tl.arange(0, _ROWS)
    exists = place < tl.load(counts + number * COUNT_STRIDE, number < LISTS, 0)
    item = tl.load(items + number * num_rows + place, exists, 0)
    adapters = tl.load(of_rows + item // max(TOP_K, 1), exists, 0)
    return number * min(TOP_K, 1), item.to(tl.int64)[:, None], adapters[:, None]


@triton.jit
def _read_segment(
    words: tl.tensor,
    numbers: tl.tensor,
    adapter: tl.tensor,
    segment: tl.tensor,
    expert: tl.tensor,
    ADAPTER_WORDS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Where the two factors are, then the rank and the columns. Rounding them only tells the compiler."""
    start = (adapter - 1).to(tl.int64) * ADAPTER_WORDS
    fields = words + start + segment * _SEGMENT_WIDTH
    offset, rank = tl.load(fields).to(tl.int64), tl.load(fields + 1)
    input_start = tl.load(fields + 2) // ALIGNMENT * ALIGNMENT
    inputs = tl.load(fields + 3) // ALIGNMENT * ALIGNMENT
    output_start = tl.load(fields + 4) // ALIGNMENT * ALIGNMENT
    outputs = tl.load(fields + 5) // ALIGNMENT * ALIGNMENT
    input_strips, output_strips = tl.cdiv(inputs, _STRIP), tl.cdiv(outputs, _STRIP)
    offset += expert.to(tl.int64) * rank * (input_strips + output_strips)
    shrink = numbers + start * (32 // numbers.dtype.element_ty.primitive_bitwidth) + offset * _STRIP
    return shrink, shrink + rank * input_strips * _STRIP, rank, input_start, inputs, output_start, outputs


@triton.jit(do_not_specialize=["first_segment", "num_rows"])
def _shrink(
    x: tl.tensor,
    narrow: tl.tensor,
    words: tl.tensor,
    numbers: tl.tensor,
    of_rows: tl.tensor,
    items: tl.tensor,
    counts: tl.tensor,
    first_segment: tl.tensor,
    num_rows: tl.tensor,
    X_STRIDE: tl.constexpr,
    ITEMS_PER_ROW: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
    ADAPTER_WORDS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    MOST_RANK: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    LISTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    expert, item, adapters = _find_tile(of_rows, items, counts, num_rows, LISTS, TOP_K)
    segment, split = tl.program_id(1), tl.program_id(2)
    x += item // ITEMS_PER_ROW * X_STRIDE
    narrow += ((split * SEGMENTS + segment) * num_rows * max(TOP_K, 1) + item) * MOST_RANK
    adapter = tl.max(adapters)
    while adapter > 0:
        shrink, _, rank, input_start, inputs, _, _ = _read_segment(
            words, numbers, adapter, first_segment + segment, expert, ADAPTER_WORDS, ALIGNMENT
        )
        is_own, width = adapters == adapter, tl.cdiv(inputs, _STRIP) * _STRIP
        for first in range(0, rank, _RANKS):
            index = first + tl.arange(0, _RANKS)[None, :]
            if x.dtype.element_ty.is_int():
                token_id = tl.load(x, is_own, 0)
                total = tl.load(shrink + index * width + token_id, index < rank, 0.0).to(tl.float32)
            else:
                total = tl.full([_ROWS, _RANKS], 0, tl.float32)
                for start in range(0, SPAN, STEP):
                    k = split * SPAN + start + tl.arange(0, STEP)
                    a = tl.load(x + input_start + k[None, :], is_own & (k[None, :] < inputs), 0.0)
                    b = tl.load(
                        shrink + index * width + k[:, None], (index < rank) & (k[:, None] < width), 0.0
                    )
                    total = tl.dot(a, b, total, input_precision="ieee")
            tl.store(narrow + index, total, is_own)
        adapter = tl.max(tl.where(adapters < adapter, adapters, 0))


@triton.jit(do_not_specialize=["first_segment", "num_rows"])
def _expand(
    out: tl.tensor,
    narrow: tl.tensor,
    words: tl.tensor,
    numbers: tl.tensor,
    of_rows: tl.tensor,
    items: tl.tensor,
    counts: tl.tensor,
    first_segment: tl.tensor,
    num_rows: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ADAPTER_WORDS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    MOST_RANK: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    LISTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    expert, item, adapters = _find_tile(of_rows, items, counts, num_rows, LISTS, TOP_K)
    segment, column = tl.program_id(1), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    num_items = num_rows.to(tl.int64) * max(TOP_K, 1)
    narrow += (segment * num_items + item) * MOST_RANK
    adapter = tl.max(adapters)
    while adapter > 0:
        _, expand, rank, _, _, output_start, outputs = _read_segment(
            words, numbers, adapter, first_segment + segment, expert, ADAPTER_WORDS, ALIGNMENT
        )
        is_own, exists = adapters == adapter, column < outputs
        total = tl.full([_ROWS, COLUMNS], 0, tl.float32)
        for first in range(0, rank, _RANKS):
            index, a = first + tl.arange(0, _RANKS), tl.full([_ROWS, _RANKS], 0, tl.float32)
            for split in tl.static_range(SPLITS):
                a += tl.load(narrow + split * SEGMENTS * num_items * MOST_RANK + index[None, :], is_own, 0.0)
            at = (column // _STRIP * rank + index[:, None]) * _STRIP + column % _STRIP
            b = tl.load(expand + at, (index[:, None] < rank) & exists, 0.0)
            total = tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
        at_out, is_changed = out + item * OUT_STRIDE + output_start + column, is_own & exists
        changed = tl.load(at_out, is_changed, 0.0).to(tl.float32) + total
        tl.store(at_out, changed.to(out.dtype.element_ty), is_changed)
        adapter = tl.max(tl.where(adapters < adapter, adapters, 0))
