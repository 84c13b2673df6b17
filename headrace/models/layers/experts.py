"""A mixture of experts. Every rank has a part of the width of every expert, so all have equal work."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from headrace.models.formats.rounding import quantize
from headrace.models.layers.base import Pass, Sublayer
from headrace.models.layers.mlp import Gated, load_gated
from headrace.models.lora.sites import Segment
from headrace.models.sharding import span
from headrace.models.source import Source
from headrace.ops.interface import Rows
from headrace.ops.lora import ExpertSites
from headrace.ops.parts import Activation, Expert, Router, Weights
from headrace.ops.quantized import Weight, dense, layout, stack
from headrace.protocol.errors import StartupError

# From an expert's number, the whole width, and this rank's share of it.
ReadExpert = Callable[[int, int, range], Expert]
_ALL = slice(None)


@dataclass(frozen=True)
class Mixture(Sublayer):
    norm: Weights
    router: Router
    experts: Weights
    activation: Activation
    shared: Gated | None = None  # an expert that every token takes
    shared_gate: Weights | None = None  # its sigmoid is that one's weight

    def __call__(self, run: Pass, x: Rows) -> Rows:
        ops = run.ops
        normed = ops.normalize(x, self.norm)
        mixed = ops.mix_experts(
            normed, None, ops.route(normed, None, self.router), self.experts, self.activation
        )
        if self.shared:
            shared = self.shared(ops, normed)
            if self.shared_gate is not None:
                shared = ops.gate(shared, ops.linear(normed, None, self.shared_gate), Activation.SIGMOID)
            mixed = ops.add(mixed, shared)
        return ops.add(x, ops.total(mixed))


def load_router(source: Source, num_experts: int, top_k: int, renormalize: bool = True) -> Router:
    """With a softmax over the experts."""
    if not 0 < top_k <= num_experts:
        raise StartupError(f"The config gives each token {top_k} of {num_experts} experts.")
    matrix = dense(source.weight("", num_experts, source.config.hidden_size))
    site = source.sites.add(Segment(source.part("", *matrix.shape))) if source.sites else None
    return Router(source.backend.load_vector(matrix), num_experts, top_k, renormalize=renormalize, site=site)


def load_experts(
    source: Source,
    router: Router,
    read: ReadExpert | None = None,
    field: str = "moe_intermediate_size",
    is_interleaved: bool = False,
) -> Weights:
    """`field` is where the config states their width. By default, they have transformers' usual names.

    `is_interleaved`: in the model that is trained, the gate's outputs alternate with the up ones.
    """
    width = getattr(source.config, field)
    own, reader = source.shard.divide(width, field), read or usual_experts(source, router.num_experts)
    source.products.append(router.top_k * 3 * len(own) * source.config.hidden_size)
    source.routed.append((source.products[-1], router.top_k / router.num_experts))
    layouts = set()

    def read_alike(number: int) -> Expert:
        expert = reader(number, width, own)
        gate_up, down = (quantize(each, source.quantize) for each in (expert.gate_up, expert.down))
        layouts.add((layout(gate_up), layout(down)))
        if len(layouts) > 1:
            raise StartupError(
                f"The experts of {source.prefix.rstrip('.')} are not all quantized alike. "
                "If they are in act-order, they cannot be divided by --tensor-parallel."
            )
        return expert._replace(gate_up=gate_up, down=down)

    experts = source.backend.load_experts(router.num_experts, read_alike, source.sites is not None)
    if sites := source.sites:
        hidden, rows = source.config.hidden_size, torch.arange(2 * width)
        halves = rows.view(width, 2).T if is_interleaved else rows.view(2, width)
        gate_up = source.part("gate_up_proj", 2 * width, hidden).take_rows(halves[:, span(own)].flatten())
        down = source.part("down_proj", hidden, width).take_columns(span(own))
        sites.of_experts[id(experts)] = ExpertSites(
            sites.add(Segment(gate_up._replace(num_experts=router.num_experts, rank_factor=2))),
            sites.add(Segment(down._replace(num_experts=router.num_experts))),
        )
    return experts


def join_halves(gate: Weight, up: Weight) -> Weight:
    joined, *others = stack([gate, up])
    if others:
        raise StartupError("An expert's gate and up matrices must be quantized alike.")
    return joined


def usual_experts(source: Source, count: int) -> ReadExpert:
    return stacked_experts(source, count) if "gate_up_proj" in source else split_experts(source)


def split_experts(
    source: Source, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> ReadExpert:
    """Three tensors for each expert."""
    hidden = source.config.hidden_size

    def read(number: int, width: int, own: range) -> Expert:
        halves = [source.weight(f"{number}.{name}", width, hidden, span(own)) for name in (gate, up)]
        return Expert(
            join_halves(*halves), source.weight(f"{number}.{down}", hidden, width, columns=span(own))
        )

    return read


def stacked_experts(
    source: Source, count: int, gate_up: str = "gate_up_proj", down: str = "down_proj"
) -> ReadExpert:
    """Two tensors for all the experts. Qwen3-VL's are published as [expert, inputs, outputs]."""
    hidden = source.config.hidden_size

    def read(number: int, width: int, own: range) -> Expert:
        shapes = (
            source.checkpoint.shape(source.stored_name(gate_up)),
            source.checkpoint.shape(source.stored_name(down)),
        )
        is_transposed = shapes == ((count, hidden, 2 * width), (count, width, hidden))

        def part(name: str, outputs: int, inputs: int, rows: slice, columns: slice) -> Weight:
            return source.expert_weight(name, (count, outputs, inputs), number, rows, columns, is_transposed)

        halves = [part(gate_up, 2 * width, hidden, span(own, 1, start), _ALL) for start in (0, width)]
        return Expert(join_halves(*halves), part(down, hidden, width, _ALL, span(own)))

    return read


def load_mixture(layer: Source, renormalize: bool) -> Mixture:
    """Qwen's."""
    config = layer.config
    router = load_router(layer.under("mlp.gate"), config.num_experts, config.num_experts_per_tok, renormalize)
    experts = load_experts(layer.under("mlp.experts"), router)
    return Mixture(layer.norm("post_attention_layernorm"), router, experts, layer.activation)


def load_grouped_mixture(layer: Source) -> Mixture:
    """DeepSeek's: sigmoid scores, a choice among the best groups of experts, and a shared expert."""
    config, gate, load_vector = layer.config, layer.under("mlp.gate"), layer.backend.load_vector
    count, top_k = config.n_routed_experts, config.num_experts_per_tok
    num_groups, top_groups = config.n_group or 1, config.topk_group or 1
    group_size, rest = divmod(count, num_groups)
    if rest or group_size < 2 or top_groups > num_groups or top_k > top_groups * group_size:
        raise StartupError(
            f"A token cannot take {top_k} of {count} experts from {top_groups} of {num_groups} groups."
        )
    router = replace(
        load_router(gate, count, top_k, bool(config.norm_topk_prob)),
        sigmoid=True,
        choice_bias=load_vector(gate.read("e_score_correction_bias", count)),
        num_groups=num_groups,
        top_groups=top_groups,
        scales=load_vector(torch.full((count,), float(config.routed_scaling_factor))),
    )
    experts, shared = load_experts(layer.under("mlp.experts"), router), None
    if width := config.moe_intermediate_size * config.n_shared_experts:
        shared = load_gated(layer.under("mlp.shared_experts"), width, "moe_intermediate_size")
    return Mixture(layer.norm("post_attention_layernorm"), router, experts, layer.activation, shared)
