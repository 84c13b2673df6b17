"""Latent attention. The cache has a rotary key and a latent for each token, which all heads share.

The matrix that would expand a latent into a head's key is applied to its query instead, and the one for its
value is applied after attention.
"""

from dataclasses import dataclass

import torch
from transformers.modeling_rope_utils import yarn_apply_mscale

from headrace.models.layers.base import AttentionSublayer, Pass
from headrace.models.lora.sites import Segment
from headrace.models.sharding import span
from headrace.models.source import Source
from headrace.ops.interface import Rows
from headrace.ops.parts import Heads, Weights
from headrace.ops.quantized import dense

_LATENT_EPSILON = 1e-6  # whatever the config says


@dataclass(frozen=True)
class LatentAttention(AttentionSublayer):
    norm: Weights
    down: Weights  # [queries, or their own latent | rotary key | latent]
    query_columns: int
    query_norm: Weights | None
    query_up: Weights | None
    into_latent: Weights
    heads: Heads
    from_latent: Weights
    out: Weights

    def __call__(self, run: Pass, x: Rows) -> Rows:
        ops, queries = run.ops, self.store(run, x)
        x, queries = run.after_store(self.heads, x, queries)
        attended = ops.attend(queries, self.heads, run.caches[self.heads])
        return ops.add_linear(x, ops.linear_per_head(attended, self.from_latent), self.out)

    def store(self, run: Pass, x: Rows) -> Rows:
        ops, heads = run.ops, self.heads
        down = ops.linear(x, self.norm, self.down)
        ops.store_latent(ops.columns(down, self.query_columns, heads.size), heads, run.caches[heads])
        queries = ops.columns(down, 0, self.query_columns)
        if self.query_up is not None:
            queries = ops.linear(queries, self.query_norm, self.query_up)
        queries = ops.linear_per_head(queries, self.into_latent, num_passed=heads.size - heads.latent_size)
        return ops.rotate_and_store(queries, heads, None)

    @property
    def cached(self) -> Heads:
        return self.heads


def load_latent_attention(layer: Source) -> LatentAttention:
    config, source, backend = layer.config, layer.under("self_attn"), layer.backend
    hidden, num_heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
    plain, rotated, value_size = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    latent, query_latent = config.kv_lora_rank, config.q_lora_rank
    own = layer.shard.divide(num_heads, "num_attention_heads")

    # A head's rotated values come first here, and a pair is half of them apart.
    pairs = torch.arange(rotated).view(-1, 2).T.flatten() if config.rope_interleave else torch.arange(rotated)
    key = source.projection("kv_a_proj_with_mqa", latent + rotated, hidden, bias=bias)
    key = key.take(torch.cat([latent + pairs, torch.arange(latent)]))
    name, inputs = ("q_b_proj", query_latent) if query_latent else ("q_proj", hidden)
    queries = source.projection(name, num_heads * (plain + rotated), inputs, span(own, plain + rotated))
    rows = torch.arange(len(queries.weight)).view(len(own), -1)
    queries = queries.take(torch.cat([rows[:, plain + pairs], rows[:, :plain]], dim=1).flatten())
    first = source.projection("q_a_proj", query_latent, hidden, bias=bias) if query_latent else queries

    expanded = plain + value_size
    up = dense(source.weight("kv_b_proj", num_heads * expanded, latent, span(own, expanded)))
    to_keys, to_values = up.view(len(own), expanded, latent).split([plain, value_size], dim=1)
    source.products.append(up.numel())
    attention = LatentAttention(
        norm=layer.norm("input_layernorm"),
        down=source.matrix(first, key),
        query_columns=len(first.weight),
        query_norm=source.norm("q_a_layernorm", query_latent, _LATENT_EPSILON) if query_latent else None,
        query_up=source.matrix(queries) if query_latent else None,
        into_latent=backend.load_per_head(to_keys.mT.contiguous()),
        heads=Heads(
            num_heads=len(own),
            num_kv_heads=1,
            size=rotated + latent,
            scale=yarn_apply_mscale(config.rope_parameters, (plain + rotated) ** -0.5),
            rotary=layer.rotary(),
            key_norm=source.norm("kv_a_layernorm", latent, _LATENT_EPSILON),
            latent_size=latent,
        ),
        from_latent=backend.load_per_head(to_values.contiguous()),
        out=source.summed_matrix("o_proj", num_heads * value_size, span(own, value_size), bias),
    )
    _add_per_head_sites(source, attention, own)
    return attention


def _add_per_head_sites(source: Source, attention: LatentAttention, own: range) -> None:
    """An adapter of kv_b_proj adds to each head's way into the latent space, and to its way out."""
    if not (sites := source.sites):
        return
    config = source.config
    plain, rotated, value_size = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    latent, expanded = config.kv_lora_rank, plain + value_size
    whole = source.part("kv_b_proj", config.num_attention_heads * expanded, latent)
    into, out_of = [], []
    for index, head in enumerate(own):
        keys = whole.take_rows(slice(head * expanded, head * expanded + plain))
        values = whole.take_rows(slice(head * expanded + plain, (head + 1) * expanded))
        query_start, latent_start = index * (rotated + plain) + rotated, index * (rotated + latent) + rotated
        into.append(Segment(keys, query_start, latent_start, is_transposed=True))
        out_of.append(Segment(values, index * latent, index * value_size))
    sites.of_matrices[id(attention.into_latent)] = sites.add(*into)
    sites.of_matrices[id(attention.from_latent)] = sites.add(*out_of)
