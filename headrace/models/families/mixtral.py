"""Mixtral: Mistral's attention, and experts in every layer."""

from headrace.models.decoder import Decoder, assemble
from headrace.models.layers.attention import load_attention
from headrace.models.layers.base import Layer
from headrace.models.layers.experts import Mixture, load_experts, load_router, split_experts
from headrace.models.source import Source


def load(model: Source) -> Decoder:
    return assemble(model, [_load_layer(layer) for layer in model.layers()])


def _load_layer(layer: Source) -> Layer:
    config = layer.config
    attention = load_attention(layer, layer.rotary(), window=layer.window())

    # transformers can also save the names that it has in memory.
    is_as_published = not layer.has_matrix("mlp.gate")
    mlp = layer.under("block_sparse_moe" if is_as_published else "mlp")
    router = load_router(mlp.under("gate"), config.num_local_experts, config.num_experts_per_tok)
    read = split_experts(mlp.under("experts"), gate="w1", up="w3", down="w2") if is_as_published else None
    experts = load_experts(mlp.under("experts"), router, read, "intermediate_size")
    return attention, Mixture(layer.norm("post_attention_layernorm"), router, experts, layer.activation)
