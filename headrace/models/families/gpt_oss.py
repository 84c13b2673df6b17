"""gpt-oss: attention sinks, a window in every other layer, and experts with a clamped activation."""

from dataclasses import replace
from functools import partial

import torch

from headrace.models.decoder import Decoder, assemble
from headrace.models.layers.attention import load_attention
from headrace.models.layers.base import Layer
from headrace.models.layers.experts import Mixture, join_halves, load_experts, load_router
from headrace.models.sharding import span
from headrace.models.source import Source
from headrace.ops.parts import Activation, Expert
from headrace.ops.reference.weights import CLAMP_LIMIT, CLAMP_SLOPE
from headrace.protocol.errors import StartupError


def load(model: Source) -> Decoder:
    config = model.config
    if (config.swiglu_limit, config.swiglu_alpha) != (CLAMP_LIMIT, CLAMP_SLOPE):
        raise StartupError(
            f"gpt_oss needs a swiglu_limit of {CLAMP_LIMIT} and a swiglu_alpha of {CLAMP_SLOPE}."
        )
    return assemble(model, list(map(_load_layer, model.layers(), config.layer_types)))


def _load_layer(layer: Source, layer_type: str) -> Layer:
    config, count, bias = layer.config, layer.config.num_local_experts, layer.config.attention_bias
    window = layer.window(layer_type)
    attention = load_attention(layer, layer.rotary(), window=window, qkv_bias=bias, out_bias=bias, sinks=True)
    router = load_router(layer.under("mlp.router"), count, config.num_experts_per_tok)
    router = replace(router, bias=layer.backend.load_vector(layer.read("mlp.router.bias", count)))
    source = layer.under("mlp.experts")
    read = partial(_read_expert, source)
    experts = load_experts(source, router, read, "intermediate_size", is_interleaved=True)
    return attention, Mixture(
        layer.norm("post_attention_layernorm"), router, experts, Activation.CLAMPED_SILU
    )


def _read_expert(source: Source, number: int, width: int, own: range) -> Expert:
    """The gate's outputs alternate with the up ones."""
    count, hidden = source.config.num_local_experts, source.config.hidden_size
    read, whole = partial(source.expert_weight, number=number, is_transposed=True), slice(None)
    gate_up = read("gate_up_proj", (count, 2 * width, hidden), rows=span(own, 2), columns=whole)
    gate_up_bias = source.read("gate_up_proj_bias", count, 2 * width, part=(number, span(own, 2)))
    return Expert(
        gate_up=join_halves(gate_up[0::2], gate_up[1::2]),
        down=read("down_proj", (count, hidden, width), rows=whole, columns=span(own)),
        gate_up_bias=torch.cat([gate_up_bias[0::2], gate_up_bias[1::2]]),
        down_bias=source.read("down_proj_bias", count, hidden, part=(number,)) * (source.shard.rank == 0),
    )
