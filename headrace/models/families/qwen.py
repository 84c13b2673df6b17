"""Qwen2 and Qwen3: dense, with experts, and as the text halves of the vision-language models."""

from dataclasses import replace
from functools import partial

from headrace.models.decoder import Decoder, assemble
from headrace.models.layers.attention import load_attention
from headrace.models.layers.base import Layer, Sublayer
from headrace.models.layers.experts import load_mixture
from headrace.models.layers.mlp import load_mlp
from headrace.models.rotary import interleaved_axes, sectioned_axes
from headrace.models.source import Source
from headrace.ops.parts import Weights


def load_qwen2(model: Source, rotary: Weights | None = None) -> Decoder:
    rotary = model.rotary() if rotary is None else rotary

    def load_layer(layer: Source, layer_type: str) -> Layer:
        return load_attention(layer, rotary, window=model.window(layer_type), qkv_bias=True), load_mlp(layer)

    return assemble(model, list(map(load_layer, model.layers(), model.config.layer_types)))


def load_qwen2_vl(model: Source) -> Decoder:
    sections = model.config.rope_parameters.get("mrope_section", [16, 24, 24])
    return load_qwen2(model, model.rotary(axes=partial(sectioned_axes, sections)))


def load_qwen3(model: Source) -> Decoder:
    windows = [model.window(layer_type) for layer_type in model.config.layer_types]
    return _qwen3(model, model.rotary(), windows, [load_mlp(layer) for layer in model.layers()])


def load_qwen3_moe(model: Source) -> Decoder:
    mlps = _sparse_mlps(model, model.config.norm_topk_prob)
    return _qwen3(model, model.rotary(), [model.window()] * len(mlps), mlps)


def load_qwen3_vl(model: Source) -> Decoder:
    return _qwen3_vl(model, [load_mlp(layer) for layer in model.layers()])


def load_qwen3_vl_moe(model: Source) -> Decoder:
    return _qwen3_vl(model, _sparse_mlps(model, renormalize=True))


def has_experts(model: Source, index: int) -> bool:
    config = model.config
    is_sparse = config.num_experts > 0 and (index + 1) % config.decoder_sparse_step == 0
    return bool(is_sparse and index not in config.mlp_only_layers)


def _sparse_mlps(model: Source, renormalize: bool) -> list[Sublayer]:
    return [
        load_mixture(layer, renormalize) if has_experts(model, index) else load_mlp(layer)
        for index, layer in enumerate(model.layers())
    ]


def _qwen3(model: Source, rotary: Weights, windows: list[int], mlps: list[Sublayer]) -> Decoder:
    bias = model.config.attention_bias
    attention = partial(load_attention, rotary=rotary, qkv_bias=bias, out_bias=bias, head_norms=True)
    layers = zip(model.layers(), windows, mlps, strict=True)
    return assemble(model, [(attention(layer, window=window), mlp) for layer, window, mlp in layers])


def _qwen3_vl(model: Source, mlps: list[Sublayer]) -> Decoder:
    sections = model.config.rope_parameters.get("mrope_section", [24, 20, 20])
    rotary = model.rotary(axes=partial(interleaved_axes, sections))
    decoder = _qwen3(model, rotary, [0] * len(mlps), mlps)
    return replace(decoder, num_deep_features=getattr(model.config, "num_deep_features", 0))
