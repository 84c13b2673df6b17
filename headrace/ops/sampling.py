"""The definition of sampling: a token is a function of the logits, the seed and the position.

Each token that the filters keep gets an exponential noise from a counter-based hash, and the
highest probability / noise wins. That draws from the right distribution, and a small change in
the logits rarely changes the winner, so back ends mostly agree.
"""

from typing import NamedTuple

import torch

INVALID_LOGITS = -1  # in place of a token, for logits with a NaN or without a finite peak
_MASK32, _MASK64 = 2**32 - 1, 2**64 - 1


class Draw(NamedTuple):
    key: int
    temperature: float
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0


def draw_key(seed: int, position: int) -> int:
    """Mixes the seed first, so that seed + 1 is not the same noise one position later."""
    return _mix64(_mix64(seed) + position)


def _mix64(x: int) -> int:
    x = (x + 0x9E3779B97F4A7C15) & _MASK64
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK64
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK64
    return x ^ (x >> 31)


def _scramble(x: torch.Tensor) -> torch.Tensor:
    x = ((x ^ (x >> 16)) * 0x7FEB352D) & _MASK32
    x = ((x ^ (x >> 15)) * 0x846CA68B) & _MASK32
    return x ^ (x >> 16)


def sample(logits: torch.Tensor, draw: Draw) -> int:
    """Applies temperature, top-k, top-p and min-p, in that order. A tie at an edge is kept."""
    peak = logits.max()
    if not peak.isfinite():
        return INVALID_LOGITS
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = ((logits - peak) / draw.temperature).exp()
    if 0 < draw.top_k < len(weights):
        weights[weights < weights.topk(draw.top_k).values[-1]] = 0
    if draw.top_p < 1:
        ranked = weights.sort(descending=True).values
        mass = ranked.double().cumsum(0)
        weights[weights < ranked[(mass < draw.top_p * mass[-1]).sum()]] = 0
    weights[weights < draw.min_p] = 0

    ids = torch.arange(len(weights), device=weights.device)
    bits = _scramble((_scramble(ids ^ (draw.key & _MASK32)) + (draw.key >> 32)) & _MASK32)
    uniform = ((bits >> 1).double() + 0.5) * 2**-31
    return int((weights / -torch.log1p(-uniform)).argmax())
