"""Draws a token for each row, as `ops/sampling.py` defines it, without waiting for the device."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.layout import upload
from headrace.ops.sampling import INVALID_LOGITS, Draw

_SPAN = 2048
_ONE = 2**40  # weights are summed as integers, which no order of summing changes


def draw(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    peaks, token_ids = logits.max(1)
    if sampled := [row for row, each in enumerate(draws) if each.temperature]:
        rows = upload(np.array(sampled), logits.device)
        token_ids[rows] = _draw_sampled(logits[rows] - peaks[rows, None], [draws[row] for row in sampled])
    return token_ids.masked_fill_(~peaks.isfinite(), INVALID_LOGITS)


def _draw_sampled(logits: Tensor, draws: list[Draw]) -> Tensor:
    """Each row's peak is zero."""
    device, size = logits.device, logits.shape[1]
    numbers = [(each.temperature, each.top_p, each.min_p, min(each.top_k or size, size)) for each in draws]
    temperature, top_p, min_p, top_k = upload(np.array(numbers), device).split(1, dim=1)
    weights, least = (logits / temperature.float()).exp_().nan_to_num_(0), min_p.float()
    if any(each.top_p < 1 or 0 < each.top_k < size for each in draws):
        ranked = weights.sort(1, descending=True).values
        kth = ranked.gather(1, top_k.long() - 1)
        mass = ((ranked >= kth) * ranked * _ONE).long().cumsum(1)
        edge = (mass < (top_p * mass[:, -1:]).long()).sum(1, keepdim=True).clamp_(max=size - 1)
        least = least.maximum(kth).maximum(ranked.gather(1, edge) * (top_p < 1))

    keys = upload(np.array([each.key for each in draws], np.uint64).view(np.int32), device)
    scores = logits.new_empty(len(draws), triton.cdiv(size, _SPAN), dtype=torch.float64)
    winners = torch.empty_like(scores, dtype=torch.int64)
    _race[scores.shape](weights, least.contiguous(), keys, scores, winners, SIZE=size, SPAN=_SPAN)
    return winners.gather(1, scores.argmax(1, keepdim=True))[:, 0]


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * tl.full([1], 0x7FEB352D, tl.uint32)
    x = (x ^ (x >> 15)) * tl.full([1], 0x846CA68B, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _race(
    weights: tl.tensor,
    least: tl.tensor,
    keys: tl.tensor,
    scores: tl.tensor,
    winners: tl.tensor,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """The best weight / noise of each span."""
    row, first = tl.program_id(0), tl.program_id(1) * SPAN
    ids = first + tl.arange(0, SPAN)
    weight = tl.load(weights + row.to(tl.int64) * SIZE + ids, ids < SIZE, 0.0)
    low, high = tl.load(keys + 2 * row).to(tl.uint32), tl.load(keys + 2 * row + 1).to(tl.uint32)
    bits = _scramble(_scramble(ids.to(tl.uint32) ^ low) + high)
    uniform = ((bits >> 1).to(tl.float64) + 0.5) / 2147483648.0
    score = tl.where(weight >= tl.load(least + row), weight, 0.0).to(tl.float64) / -tl.log(1 - uniform)
    at = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + at, tl.max(score, 0))
    tl.store(winners + at, (first + tl.argmax(score, 0)).to(tl.int64))
