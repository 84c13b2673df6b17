"""Qwen3-Next and Qwen3.5: mostly delta nets, and gated attention in the other layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from headrace.models.decoder import Decoder, assemble
from headrace.models.families.qwen import has_experts
from headrace.models.layers.attention import load_attention
from headrace.models.layers.base import Layer, Sublayer
from headrace.models.layers.delta_net import load_delta_net
from headrace.models.layers.experts import Mixture, load_mixture
from headrace.models.layers.mlp import load_gated, load_mlp
from headrace.models.layers.prediction_head import HeadNames, load_prediction_head
from headrace.models.rotary import interleaved_axes
from headrace.models.source import Source

_HEAD_NAMES = HeadNames("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")


def load_qwen3_next(model: Source) -> Decoder:
    def load_either(layer: Source, index: int) -> Sublayer:
        return (
            _load_mixture(layer, model.config.norm_topk_prob)
            if has_experts(model, index)
            else load_mlp(layer)
        )

    return _load(model, load_either, is_grouped=True)


def load_qwen3_5(model: Source) -> Decoder:
    return _load(model, lambda layer, _: load_mlp(layer), is_grouped=False)


def load_qwen3_5_moe(model: Source) -> Decoder:
    return _load(model, lambda layer, _: _load_mixture(layer, renormalize=True), is_grouped=False)


def _load(model: Source, load_second: Callable[[Source, int], Sublayer], is_grouped: bool) -> Decoder:
    model, config, bias = replace(model, norm_offset=1.0), model.config, model.config.attention_bias
    sections = config.rope_parameters.get("mrope_section", [11, 11, 10])
    rotary = model.rotary(is_partial=True, axes=partial(interleaved_axes, sections))
    attention = partial(
        load_attention, rotary=rotary, qkv_bias=bias, out_bias=bias, head_norms=True, gated=True
    )

    def load_layer(layer: Source, index: int, layer_type: str) -> Layer:
        first = load_delta_net(layer, is_grouped) if layer_type == "linear_attention" else attention(layer)
        return first, load_second(layer, index)

    head = load_prediction_head(
        model.under("mtp"), _HEAD_NAMES, lambda: load_layer(model.under("mtp.layers.0"), 0, "full_attention")
    )
    layers = [load_layer(layer, at, config.layer_types[at]) for at, layer in enumerate(model.layers())]
    return assemble(model, layers, head)


def _load_mixture(layer: Source, renormalize: bool) -> Mixture:
    config, field = layer.config, "shared_expert_intermediate_size"
    return replace(
        load_mixture(layer, renormalize),
        shared=load_gated(layer.under("mlp.shared_expert"), getattr(config, field), field),
        shared_gate=layer.matrix(layer.projection("mlp.shared_expert_gate", 1, config.hidden_size)),
    )
