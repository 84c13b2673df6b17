"""Chooses each row's experts, and lists each expert's rows as it does so.

A pair is one choice of one row, and has the number `row * top_k + rank`. Pairs take their places in an
expert's list by an atomic addition, so the order there varies. No pair's result depends on its place.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.lora import Site
from headrace.ops.parts import Router

COUNT_STRIDE = tl.constexpr(32)  # a cache line for each expert's count, so that the additions do not queue
_HIGHEST = tl.constexpr(3e38)
_MOST_FEW_ROWS = 512


class Choices(NamedTuple):
    weights: Tensor  # float32 [rows, top_k], best first. A padding row's are not written
    experts: Tensor  # [rows, top_k]. Even a padding row's exist
    pairs: Tensor  # [experts, rows], valid up to each expert's count
    counts: Tensor  # [experts, COUNT_STRIDE], in the first column
    num_live: Tensor  # on the device: the rows from there on are padding, and are in no list


def route(
    x: Tensor,
    router: Router,
    num_live: Tensor,
    repeatable: bool,
    add_lora: Callable[[Tensor, Tensor, Site], object] | None = None,
) -> Choices:
    num_rows, num_experts = len(x), router.num_experts
    choices = Choices(
        x.new_empty(num_rows, router.top_k, dtype=torch.float32),
        x.new_empty(num_rows, router.top_k, dtype=torch.int32),
        x.new_empty(num_experts, num_rows, dtype=torch.int32),
        x.new_empty(num_experts, COUNT_STRIDE.value, dtype=torch.int32),
        num_live,
    )
    logits = _partial_logits(x, router, choices.counts, is_split=repeatable or num_rows <= _MOST_FEW_ROWS)
    if router.site and add_lora:
        add_lora(logits[0], x, router.site)
    num_groups = router.num_groups if router.top_groups < router.num_groups else 1
    groups, group_lanes = map(triton.next_power_of_2, (num_groups, num_experts // num_groups))
    rows = max(1024 // (groups * group_lanes), 1)
    _choose[(triton.cdiv(num_rows, rows),)](
        *(logits, router.bias, router.choice_bias, router.scales, *choices, num_rows),
        SPLITS=len(logits),
        NUM_EXPERTS=num_experts,
        TOP_K=router.top_k,
        SIGMOID=router.sigmoid,
        RENORMALIZE=router.renormalize,
        NUM_GROUPS=num_groups,
        TOP_GROUPS=router.top_groups,
        GROUPS=groups,
        LANES=groups * group_lanes,
        ROWS=rows,
        num_warps=8,
    )
    return choices


def _partial_logits(x: Tensor, router: Router, counts: Tensor, is_split: bool) -> Tensor:
    """[splits, rows, experts]. With few rows, only splits of the inputs give the GPU enough programs."""
    num_rows, size = x.shape
    columns, rows, step = (64, 32, 64) if is_split else (64, 64, 32)
    steps = triton.cdiv(size, step)
    span = max(triton.cdiv(steps, 16), 4) if is_split else steps
    logits = x.new_empty(triton.cdiv(steps, span), num_rows, router.num_experts, dtype=torch.float32)
    _router_logits[triton.cdiv(router.num_experts, columns), len(logits), triton.cdiv(num_rows, rows)](
        *(x, router.matrix, logits, counts, num_rows),
        X_STRIDE=x.stride(0),
        SIZE=size,
        NUM_EXPERTS=router.num_experts,
        SPAN=span * step,
        COLUMNS=columns,
        ROWS=rows,
        STEP=step,
    )
    return logits


@triton.jit(do_not_specialize=["num_rows"])
def _router_logits(
    x: tl.tensor,
    matrix: tl.tensor,
    logits: tl.tensor,
    counts: tl.tensor,
    num_rows: tl.tensor,
    X_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    SPAN: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """It also clears the counts, which saves a launch."""
    expert, split = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None], tl.program_id(1)
    row = (tl.program_id(2) * ROWS + tl.arange(0, ROWS)[None, :]).to(tl.int64)
    if (split == 0) & (tl.program_id(2) == 0):
        tl.store(counts + expert * COUNT_STRIDE, 0, expert < NUM_EXPERTS)

    total = tl.full([COLUMNS, ROWS], 0, tl.float32)
    for start in range(0, SPAN, STEP):
        k = split * SPAN + start + tl.arange(0, STEP)
        a = tl.load(matrix + expert * SIZE + k[None, :], (expert < NUM_EXPERTS) & (k[None, :] < SIZE), 0.0)
        b = tl.load(x + row * X_STRIDE + k[:, None], (row < num_rows) & (k[:, None] < SIZE), 0.0)
        total = tl.dot(a, b.to(tl.float32), total, input_precision="tf32x3")  # nearly float32's precision
    at = (split * num_rows + row) * NUM_EXPERTS + expert
    tl.store(logits + at, total, (expert < NUM_EXPERTS) & (row < num_rows))


@triton.jit(do_not_specialize=["num_rows"])
def _choose(
    partial_logits: tl.tensor,
    bias: tl.tensor | None,
    choice_bias: tl.tensor | None,
    scales: tl.tensor | None,
    weights: tl.tensor,
    experts: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    num_live: tl.tensor,
    num_rows: tl.tensor,
    SPLITS: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """An expert has a lane. The groups, and the experts of a group, are padded to a power of two."""
    row, lane = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)[None, :]
    group, member = lane // (LANES // GROUPS), lane % (LANES // GROUPS)
    expert = group * (NUM_EXPERTS // NUM_GROUPS) + member
    exists = (group < NUM_GROUPS) & (member < NUM_EXPERTS // NUM_GROUPS)

    logits = tl.full([ROWS, LANES], 0, tl.float32)
    for split in tl.static_range(SPLITS):
        at = (split * num_rows + row).to(tl.int64) * NUM_EXPERTS + expert
        logits += tl.load(partial_logits + at, exists & (row < num_rows), 0.0)
    if bias is not None:
        logits += tl.load(bias + expert, exists, 0.0)
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        logits = tl.where(exists, logits, -float("inf"))
        scores = tl.exp(logits - tl.max(logits, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]

    merits = scores
    if choice_bias is not None:
        merits += tl.load(choice_bias + expert, exists, 0.0)
    # Every expert's merit becomes finite, so that a row has distinct experts that exist, whatever its input.
    merits = tl.where(merits < _HIGHEST, tl.maximum(merits, -_HIGHEST), _HIGHEST)
    merits = tl.where(exists, merits, -float("inf"))
    if NUM_GROUPS > 1:
        is_dropped = _outside_best_groups(merits, GROUPS, TOP_GROUPS)
        merits = tl.where(exists & is_dropped, -_HIGHEST, merits)
    ranks = tl.full([ROWS, LANES], TOP_K, tl.int32)
    for rank in range(TOP_K):
        is_best = lane == tl.argmax(merits, 1)[:, None]
        ranks, merits = tl.where(is_best, rank, ranks), tl.where(is_best, -float("inf"), merits)

    if RENORMALIZE:
        scores /= tl.sum(tl.where(ranks < TOP_K, scores, 0.0), 1)[:, None] + 1e-20
    if scales is not None:
        scores *= tl.load(scales + expert, exists, 0.0)
    pair, is_chosen = row * TOP_K + ranks, (ranks < TOP_K) & (row < tl.load(num_live))
    tl.store(weights + pair, scores, is_chosen)
    tl.store(experts + pair, expert, (ranks < TOP_K) & (row < num_rows))
    count = counts + tl.broadcast_to(expert * COUNT_STRIDE, ROWS, LANES)
    place = tl.atomic_add(count, 1, is_chosen, sem="relaxed")
    tl.store(pairs + expert * num_rows + place, pair, is_chosen)


@triton.jit
def _outside_best_groups(merits: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    grouped = tl.reshape(merits, merits.shape[0], GROUPS, merits.shape[1] // GROUPS)
    best, best_at = tl.max(grouped, 2, return_indices=True)
    is_best = tl.arange(0, grouped.shape[2])[None, None, :] == best_at[:, :, None]
    sums = best + tl.max(tl.where(is_best, -float("inf"), grouped), 2)

    own, other, group = sums[:, :, None], sums[:, None, :], tl.arange(0, GROUPS)
    is_better = (other > own) | ((other == own) & (group[None, None, :] < group[None, :, None]))
    is_outside = tl.sum(is_better.to(tl.int32), 2) >= TOP_GROUPS
    return tl.reshape(tl.broadcast_to(is_outside[:, :, None], grouped.shape), merits.shape)
