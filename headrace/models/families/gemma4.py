"""Gemma 4: heads that differ by layer, layers that borrow an earlier cache, and experts beside the MLP."""

from dataclasses import dataclass, replace

import torch

from headrace.models.decoder import Decoder, assemble
from headrace.models.layers.attention import Attention, load_attention
from headrace.models.layers.base import Layer, Pass, Scale, Sublayer
from headrace.models.layers.experts import load_experts, load_router
from headrace.models.layers.layer_inputs import load_layer_input, load_layer_inputs
from headrace.models.layers.mlp import Mlp, load_gated
from headrace.models.source import Source
from headrace.ops.interface import Rows
from headrace.ops.parts import Heads, Router, Weights
from headrace.protocol.errors import StartupError


@dataclass(frozen=True)
class MlpBesideExperts(Sublayer):
    mlp: Mlp
    mlp_out_norm: Weights
    router_norm: Weights
    router: Router
    experts_norm: Weights
    experts: Weights
    experts_out_norm: Weights

    def __call__(self, run: Pass, x: Rows) -> Rows:
        ops, mlp = run.ops, self.mlp
        dense = ops.normalize(ops.total(mlp.gated(ops, x, mlp.norm)), self.mlp_out_norm)
        choices = ops.route(x, self.router_norm, self.router)
        mixed = ops.total(ops.mix_experts(x, self.experts_norm, choices, self.experts, mlp.gated.activation))
        return ops.add(x, ops.add(dense, mixed, self.experts_out_norm), mlp.out_norm)


def load(model: Source) -> Decoder:
    config = model.config
    inputs = load_layer_inputs(model) if config.hidden_size_per_layer_input else None
    layers: list[Layer] = []
    lenders: dict[str, Heads] = {}  # the last of each type that has a cache
    for index, layer in enumerate(model.layers()):
        layer, layer_type = replace(layer, config=config.per_layer_config[index]), config.layer_types[index]
        borrows = index >= config.num_hidden_layers - config.num_kv_shared_layers
        if borrows and layer_type not in lenders:
            raise StartupError(f"Layer {index} shares a cache, but no earlier {layer_type} layer has one.")
        attention = _load_attention(layer, layer_type, lenders[layer_type] if borrows else None)
        if not borrows:
            lenders[layer_type] = attention.heads
        mlp = _load_mlp(layer, is_double=borrows and config.use_double_wide_mlp)
        own_input = [load_layer_input(layer, inputs, index)] if inputs else []
        layers.append((attention, mlp, *own_input, Scale(float(layer.read("layer_scalar", 1)))))
    return replace(
        assemble(model, layers),
        embedding_scale=config.hidden_size**0.5,
        front=(inputs,) if inputs else (),
        logit_cap=config.final_logit_softcapping or 0.0,
    )


def _load_attention(layer: Source, layer_type: str, borrows_from: Heads | None) -> Attention:
    config = layer.config
    has_values = layer_type == "sliding_attention" or not config.attention_k_eq_v
    attention = load_attention(
        layer,
        layer.rotary(layer_type),
        window=layer.window(layer_type),
        scale=1.0,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        head_norms=True,
        out_norm=layer.norm("post_attention_layernorm"),
        names=("q_proj", "k_proj", "v_proj" if has_values else "k_proj"),
        borrows_from=borrows_from,
    )
    return replace(
        attention, heads=replace(attention.heads, value_norm=layer.norm_of(torch.ones(config.head_dim)))
    )


def _load_mlp(layer: Source, is_double: bool) -> Sublayer:
    config, hidden = layer.config, layer.config.hidden_size
    gated = load_gated(layer.under("mlp"), config.intermediate_size * (2 if is_double else 1))
    mlp = Mlp(layer.norm("pre_feedforward_layernorm"), gated, layer.norm("post_feedforward_layernorm"))
    if not config.enable_moe_block:
        return mlp
    router = load_router(layer.under("router.proj"), config.num_experts, config.top_k_experts)
    scales = layer.backend.load_vector(layer.read("router.per_expert_scale", config.num_experts))
    return MlpBesideExperts(
        mlp=mlp,
        mlp_out_norm=layer.norm("post_feedforward_layernorm_1"),
        router_norm=layer.norm_of(layer.read("router.scale", hidden).float() * hidden**-0.5),
        router=replace(router, scales=scales),
        experts_norm=layer.norm("pre_feedforward_layernorm_2"),
        experts=load_experts(layer.under("experts"), router),
        experts_out_norm=layer.norm("post_feedforward_layernorm_2"),
    )
