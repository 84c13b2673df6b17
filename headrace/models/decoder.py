"""The fused decoder: the Llama family, written once against `Ops`."""

from dataclasses import dataclass

import torch

from headrace.models.checkpoint import Checkpoint
from headrace.models.config import Config
from headrace.ops.interface import Backend, Cache, Ops, Rows, Weights


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Weights
    qkv: Weights
    attention_out: Weights
    mlp_norm: Weights
    gate_up: Weights
    down: Weights


@dataclass(frozen=True, slots=True)
class Decoder:
    embedding: Weights
    layers: list[Layer]
    norm: Weights
    head: Weights

    def forward(self, ops: Ops, caches: list[Cache], logits: bool = True) -> Rows:
        """Logits or final hidden states, for the batch's output rows."""
        x = ops.embed(self.embedding)  # [rows, hidden]
        for layer, cache in zip(self.layers, caches, strict=True):
            queries = ops.project_qkv(x, layer.attention_norm, layer.qkv, cache)
            if layer is self.layers[-1]:  # the other rows had only their keys and values left to give
                x, queries = ops.keep_outputs(x, queries)
            x = ops.add_linear(x, ops.attend(queries, cache), layer.attention_out)
            x = ops.add_linear(x, ops.gated_linear(x, layer.mlp_norm, layer.gate_up), layer.down)
        return ops.project_output(x, self.norm, self.head if logits else None)


def load_decoder(config: Config, checkpoint: Checkpoint, backend: Backend) -> Decoder:
    hidden, inner = config.hidden_size, config.intermediate_size
    q_size, kv_size = (
        config.num_attention_heads * config.head_dim,
        config.num_key_value_heads * config.head_dim,
    )

    def norm(name: str) -> Weights:
        return backend.load_norm(checkpoint.read(f"{name}.weight", hidden))

    def matrix(prefix: str, inputs: int, bias: bool = False, gated: bool = False, **outputs: int) -> Weights:
        """The named projections of one input, stacked."""
        parts = {prefix + name: size for name, size in outputs.items()}
        weights = [checkpoint.read(f"{name}.weight", size, inputs) for name, size in parts.items()]
        biases = [checkpoint.read(f"{name}.bias", size) for name, size in parts.items() if bias]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        return backend.load_matrix(weight, torch.cat(biases) if biases else None, gated)

    def layer(prefix: str) -> Layer:
        attention, mlp = f"{prefix}.self_attn.", f"{prefix}.mlp."
        return Layer(
            attention_norm=norm(f"{prefix}.input_layernorm"),
            qkv=matrix(
                attention, hidden, config.attention_bias, q_proj=q_size, k_proj=kv_size, v_proj=kv_size
            ),
            attention_out=matrix(attention, q_size, config.attention_bias, o_proj=hidden),
            mlp_norm=norm(f"{prefix}.post_attention_layernorm"),
            gate_up=matrix(mlp, hidden, config.mlp_bias, gated=True, gate_proj=inner, up_proj=inner),
            down=matrix(mlp, inner, config.mlp_bias, down_proj=hidden),
        )

    embedding = matrix("model.", hidden, embed_tokens=config.vocab_size)
    head = embedding if config.tie_word_embeddings else matrix("", hidden, lm_head=config.vocab_size)
    layers = [layer(f"model.layers.{i}") for i in range(config.num_hidden_layers)]
    return Decoder(embedding, layers, norm("model.norm"), head)
