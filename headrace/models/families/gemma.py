"""Gemma 1 to 3. Their norms add one to their weights, and their embeddings are scaled up."""

from dataclasses import replace

from headrace.models.decoder import Decoder, assemble
from headrace.models.layers.attention import load_attention
from headrace.models.layers.base import Layer
from headrace.models.layers.mlp import Mlp, load_gated, load_mlp
from headrace.models.source import Source


def load_gemma(model: Source) -> Decoder:
    model, bias = replace(model, norm_offset=1.0), model.config.attention_bias

    def load_layer(layer: Source) -> Layer:
        return load_attention(layer, model.rotary(), qkv_bias=bias, out_bias=bias), load_mlp(layer)

    decoder = assemble(model, [load_layer(layer) for layer in model.layers()])
    return replace(decoder, embedding_scale=model.config.hidden_size**0.5)


def load_gemma2(model: Source) -> Decoder:
    return _with_branch_norms(model, model.config.attn_logit_softcapping or 0.0, head_norms=False)


def load_gemma3(model: Source) -> Decoder:
    return _with_branch_norms(model, score_cap=0.0, head_norms=True)


def _with_branch_norms(model: Source, score_cap: float, head_norms: bool) -> Decoder:
    model, config = replace(model, norm_offset=1.0), model.config

    def load_layer(layer: Source, layer_type: str) -> Layer:
        attention = load_attention(
            layer,
            model.rotary(layer_type),
            window=model.window(layer_type),
            scale=config.query_pre_attn_scalar**-0.5,
            cap=score_cap,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            head_norms=head_norms,
            out_norm=layer.norm("post_attention_layernorm"),
        )
        gated = load_gated(layer.under("mlp"), config.intermediate_size)
        return attention, Mlp(
            layer.norm("pre_feedforward_layernorm"), gated, layer.norm("post_feedforward_layernorm")
        )

    return replace(
        assemble(model, list(map(load_layer, model.layers(), config.layer_types))),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping or 0.0,
    )
