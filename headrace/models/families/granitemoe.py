"""Granite's mixtures of experts, which scale the embeddings, the scores, each branch and the logits."""

from dataclasses import replace

from headrace.models.decoder import Decoder, assemble
from headrace.models.layers.attention import load_attention
from headrace.models.layers.base import Layer, Scale
from headrace.models.layers.experts import Mixture, load_experts, load_router, stacked_experts
from headrace.models.source import Source


def load(model: Source) -> Decoder:
    # In place of multiplying every branch, the residual stream is divided once. Only the norms read it.
    config, branch_factor = model.config, model.config.residual_multiplier
    model = replace(model, epsilon_factor=branch_factor**-2)
    return replace(
        assemble(model, [_load_layer(layer) for layer in model.layers()]),
        front=(Scale(config.embedding_multiplier / branch_factor),),
        logits_norm=model.norm_of(
            model.read("norm.weight", config.hidden_size).float() / config.logits_scaling
        ),
    )


def _load_layer(layer: Source) -> Layer:
    config, mlp = layer.config, layer.under("block_sparse_moe")
    count, bias = config.num_local_experts, config.attention_bias
    attention = load_attention(
        layer, layer.rotary(), scale=config.attention_multiplier, qkv_bias=bias, out_bias=bias
    )

    # transformers can also save the names that it has in memory.
    is_as_published = not mlp.has_matrix("router")
    router = load_router(
        mlp.under("router.layer" if is_as_published else "router"), count, config.num_experts_per_tok
    )
    read = (
        stacked_experts(mlp, count, "input_linear.weight", "output_linear.weight")
        if is_as_published
        else None
    )
    experts = load_experts(mlp.under("experts"), router, read, "intermediate_size")
    return attention, Mixture(layer.norm("post_attention_layernorm"), router, experts, layer.activation)
