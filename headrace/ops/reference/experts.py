"""The definition of a mixture of experts."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from headrace.ops.lora import ExpertSites
from headrace.ops.parts import Activation, Router
from headrace.ops.reference.lora import RowAdapters
from headrace.ops.reference.weights import Experts, activate, multiply


class Choices(NamedTuple):
    """[rows, top_k], best first. Of equals, the lower expert is the better."""

    experts: Tensor
    weights: Tensor  # float32


def route(x: Tensor, router: Router, adapters: RowAdapters | None = None) -> Choices:
    logits = functional.linear(x.float(), router.matrix.view(router.num_experts, -1), router.bias)
    if router.site and adapters:
        adapters.add(logits, x, router.site)
    scores = logits.sigmoid() if router.sigmoid else logits.softmax(1)
    merits = scores if router.choice_bias is None else scores + router.choice_bias
    if router.top_groups < router.num_groups:
        groups = merits.unflatten(1, (router.num_groups, -1))
        best_groups = _best(groups.topk(2).values.sum(2), router.top_groups)
        is_kept = torch.zeros_like(groups[..., 0], dtype=torch.bool).scatter_(1, best_groups, True)
        merits = groups.masked_fill(~is_kept[..., None], -torch.inf).flatten(1)
    experts = _best(merits, router.top_k)
    weights = scores.gather(1, experts)
    if router.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return Choices(experts, weights if router.scales is None else weights * router.scales[experts])


def mix(
    x: Tensor,
    choices: Choices,
    experts: Experts,
    activation: Activation,
    sites: ExpertSites | None = None,
    adapters: RowAdapters | None = None,
) -> Tensor:
    results = x.new_zeros(*choices.experts.shape, x.shape[1])
    for number in choices.experts.unique().tolist():
        gate_up_bias, down_bias = (
            None if each is None else each[number] for each in (experts.gate_up_bias, experts.down_bias)
        )
        rows, ranks = (choices.experts == number).nonzero(as_tuple=True)
        gate_up = multiply(x[rows], experts.gate_up[number], gate_up_bias)
        if sites and adapters:
            adapters.take(rows).add(gate_up, x[rows], sites.gate_up, number)
        gate, up = gate_up.chunk(2, dim=1)
        down = multiply(inner := activate(gate, up, activation), experts.down[number], down_bias)
        if sites and adapters:
            adapters.take(rows).add(down, inner, sites.down, number)
        results[rows, ranks] = down
    return (results * choices.weights[..., None]).sum(1).to(x.dtype)


def _best(merits: Tensor, count: int) -> Tensor:
    return merits.sort(dim=1, descending=True, stable=True).indices[:, :count]
