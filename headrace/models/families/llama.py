"""Llama, and the two families that differ from it only by a window and by how they store their matrices."""

from headrace.models.decoder import Decoder, assemble
from headrace.models.layers.attention import load_attention
from headrace.models.layers.base import Layer
from headrace.models.layers.mlp import load_mlp
from headrace.models.source import Source


def load_llama(model: Source) -> Decoder:
    config = model.config

    def load_layer(layer: Source) -> Layer:
        bias = config.attention_bias
        attention = load_attention(layer, model.rotary(), qkv_bias=bias, out_bias=bias)
        return attention, load_mlp(layer, bias=config.mlp_bias)

    return assemble(model, [load_layer(layer) for layer in model.layers()])


def load_mistral(model: Source) -> Decoder:
    def load_layer(layer: Source) -> Layer:
        return load_attention(layer, model.rotary(), window=model.window()), load_mlp(layer)

    return assemble(model, [load_layer(layer) for layer in model.layers()])


def load_phi3(model: Source) -> Decoder:
    def load_layer(layer: Source) -> Layer:
        rotary, names = model.rotary(is_partial=True), ("qkv_proj",) * 3
        attention = load_attention(layer, rotary, window=model.window(), names=names)
        return attention, load_mlp(layer, is_merged=True)

    return assemble(model, [load_layer(layer) for layer in model.layers()])
