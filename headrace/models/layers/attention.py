"""Attention with keys and values for each group of heads."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch

from headrace.models.layers.base import AttentionSublayer, Pass
from headrace.models.sharding import span
from headrace.models.source import Projection, Source
from headrace.ops.interface import Rows
from headrace.ops.parts import Activation, Heads, Weights
from headrace.protocol.errors import StartupError


@dataclass(frozen=True)
class Attention(AttentionSublayer):
    norm: Weights
    qkv: Weights
    heads: Heads
    out: Weights
    out_norm: Weights | None = None
    gate: Weights | None = None  # its sigmoid scales the heads' results
    borrows_from: Heads | None = None  # an earlier layer's: it then projects only queries

    def __call__(self, run: Pass, x: Rows) -> Rows:
        ops, queries = run.ops, self.store(run, x)
        x, queries = run.after_store(self.heads, x, queries)
        attended = ops.attend(queries, self.heads, run.caches[self.borrows_from or self.heads])
        if self.gate is not None:
            attended = ops.gate(attended, ops.linear(x, self.norm, self.gate), Activation.SIGMOID)
        return ops.add_linear(x, attended, self.out, self.out_norm)

    def store(self, run: Pass, x: Rows) -> Rows:
        projected = run.ops.linear(x, self.norm, self.qkv)
        return run.ops.rotate_and_store(projected, self.heads, run.caches.get(self.heads))

    @property
    def cached(self) -> Heads | None:
        return None if self.borrows_from else self.heads

    @property
    def kind(self) -> Hashable:
        return Attention, self.heads.window, self.heads.size, self.borrows_from is None


def load_attention(
    layer: Source,
    rotary: Weights,
    *,
    window: int = 0,
    scale: float | None = None,
    cap: float = 0.0,
    qkv_bias: bool = False,
    out_bias: bool = False,
    head_norms: bool = False,
    out_norm: Weights | None = None,
    sinks: bool = False,
    gated: bool = False,
    names: tuple[str, str, str] = ("q_proj", "k_proj", "v_proj"),
    borrows_from: Heads | None = None,
) -> Attention:
    """With `gated`, each head's query is followed by its gate. Three equal `names` are one merged matrix."""
    config, source = layer.config, layer.under("self_attn")
    num_heads, num_kv_heads, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    if num_heads % num_kv_heads:
        raise StartupError("num_attention_heads must be a multiple of num_key_value_heads.")
    own, own_kv = (
        layer.shard.divide(num_heads, "num_attention_heads"),
        layer.shard.divide_kv_heads(num_kv_heads),
    )

    is_merged, query_size = len(set(names)) == 1, 2 * size if gated else size
    queries_end, kv_rows = num_heads * query_size, num_kv_heads * size

    def read(name: str, share: range, head_size: int, outputs: int, start: int) -> Projection:
        outputs, start = (queries_end + 2 * kv_rows, start) if is_merged else (outputs, 0)
        return source.projection(name, outputs, config.hidden_size, span(share, head_size, start), qkv_bias)

    projections, gate = [read(names[0], own, query_size, queries_end, 0)], None
    if gated:
        query_rows, gate_rows = torch.arange(len(own) * query_size).view(-1, 2, size).unbind(1)
        gate = source.matrix(projections[0].take(gate_rows.flatten()))
        projections = [projections[0].take(query_rows.flatten())]
    query_norm = source.norm("q_norm", size) if head_norms else None
    if borrows_from:
        heads = replace(borrows_from, query_norm=query_norm)
    else:
        projections.append(read(names[1], own_kv, size, kv_rows, queries_end))
        projections.append(read(names[2], own_kv, size, kv_rows, queries_end + kv_rows))
        own_sinks = source.read("sinks", num_heads, part=(span(own),)) if sinks else None
        heads = Heads(
            num_heads=len(own),
            num_kv_heads=len(own_kv),
            size=size,
            scale=size**-0.5 if scale is None else scale,
            rotary=rotary,
            window=window,
            cap=cap,
            query_norm=query_norm,
            key_norm=source.norm("k_norm", size) if head_norms else None,
            sinks=None if own_sinks is None else source.backend.load_vector(own_sinks),
        )
    out = source.summed_matrix("o_proj", num_heads * size, span(own, size), out_bias)
    norm = layer.norm("input_layernorm")
    return Attention(norm, source.matrix(*projections), heads, out, out_norm, gate, borrows_from)
