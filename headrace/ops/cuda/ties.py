"""Has the reference break near-ties as the kernels did, so that the two can be compared.

In half precision, a router's input differs by rounding between the two, which is enough to flip a close
choice. So the reference routes the very rows that the kernels routed. It still makes its own choice from
them, and only a tie at the level of float32's rounding goes the kernels' way.

That rounding also flips some codes of an FP8 cache, and one step of a large key can change all of a row's
weights. So the reference takes the kernels' key and value wherever its own are that close to them.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.ops.cuda.norm import Rows
from headrace.ops.cuda.ops import CudaOps
from headrace.ops.cuda.routing import Choices
from headrace.ops.paged import Cache
from headrace.ops.parts import Heads, Router
from headrace.ops.reference.ops import ReferenceOps
from headrace.ops.reference.weights import Norm
from headrace.protocol.blocks import BLOCK_SIZE

_TIE = 1e-4  # of a score
_FP8_TIE = 0.15  # of a head's length; neighbouring codes differ by up to an eighth


class _Routing(NamedTuple):
    """Copies from one call of `route`. They stay at their addresses, so a graph can fill them."""

    inputs: Tensor  # [rows, hidden]
    pairs: Tensor  # [experts, rows]
    counts: Tensor  # [experts]


class _Replaced:
    """The same operations, but for these two."""

    def __init__(self, ops: object, route: Callable[..., object], attend: Callable[..., object]) -> None:
        self._ops, self.route, self.attend = ops, route, attend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)


class Ties:
    """A pass on `following` must come after the same batch's pass on `recording`."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows, self._routings = max_rows, list[_Routing]()
        self._caches: dict[Heads, Cache] = {}

    def recording(self, ops: CudaOps) -> Any:
        calls = count()

        def route(x: Rows, norm: Norm | None, router: Router) -> Choices:
            inputs, choices, call = x.read(norm), ops.route(x, norm, router), next(calls)
            if call == len(self._routings):  # the first pass comes before any capture
                pairs = choices.pairs.new_empty(router.num_experts, self._max_rows)
                room = inputs.new_empty(self._max_rows, inputs.shape[1])
                self._routings.append(_Routing(room, pairs, pairs.new_empty(router.num_experts)))
            kept = self._routings[call]
            kept.inputs[: len(inputs)] = inputs
            kept.pairs[:, : len(inputs)] = choices.pairs
            kept.counts.copy_(choices.counts[:, 0])
            return choices

        def attend(queries: Rows, heads: Heads, cache: Cache) -> Rows:
            self._caches[heads] = cache
            return ops.attend(queries, heads, cache)

        return _Replaced(ops, route, attend)

    def following(self, ops: ReferenceOps) -> Any:
        routings = iter(self._routings)

        def route(x: Tensor, norm: Norm | None, router: Router) -> object:
            inputs, pairs, counts = next(routings)
            experts, ranks = (torch.arange(self._max_rows).to(counts) < counts[:, None]).nonzero(
                as_tuple=True
            )
            rows = (pairs[experts, ranks] // router.top_k).clamp(0, len(x) - 1)  # they may be wrong
            bias = x.new_zeros(len(x), router.num_experts, dtype=torch.float32)
            bias[rows, experts] = _TIE
            bias += 0 if router.choice_bias is None else router.choice_bias
            return ops.route(inputs[: len(x)], None, replace(router, choice_bias=bias))

        def attend(queries: Tensor, heads: Heads, cache: Cache) -> Tensor:
            _take_close_codes(cache, self._caches[heads])
            return ops.attend(queries, heads, cache)

        return _Replaced(ops, route, attend)


def _take_close_codes(own: Cache, theirs: Cache) -> None:
    if own.scales is None or theirs.scales is None:
        return
    places = torch.arange(len(own.keys), device=own.keys.device)
    keys_are_close, values_are_close = (
        (ours - other).norm(dim=2) <= _FP8_TIE * ours.norm(dim=2)
        for ours, other in zip(own.read(places), theirs.read(places), strict=True)
    )
    is_close = keys_are_close & values_are_close  # [place, head]
    own.keys[is_close], own.values[is_close] = theirs.keys[is_close], theirs.values[is_close]
    by_block = is_close.unflatten(0, (-1, BLOCK_SIZE)).mT[:, :, None]
    own.scales.copy_(theirs.scales.where(by_block, own.scales))
