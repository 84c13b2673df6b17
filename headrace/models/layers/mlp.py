"""The gated MLP."""

from dataclasses import dataclass

from headrace.models.layers.base import Pass, Sublayer
from headrace.models.sharding import span
from headrace.models.source import Source
from headrace.ops.interface import Ops, Rows
from headrace.ops.parts import Activation, Weights


@dataclass(frozen=True, slots=True)
class Gated:
    gate_up: Weights
    down: Weights
    activation: Activation

    def __call__(self, ops: Ops, x: Rows, norm: Weights | None = None) -> Rows:
        """This rank's term of the result."""
        return ops.linear(ops.gated_linear(x, norm, self.gate_up, self.activation), None, self.down)


@dataclass(frozen=True)
class Mlp(Sublayer):
    norm: Weights
    gated: Gated
    out_norm: Weights | None = None

    def __call__(self, run: Pass, x: Rows) -> Rows:
        inner = run.ops.gated_linear(x, self.norm, self.gated.gate_up, self.gated.activation)
        return run.ops.add_linear(x, inner, self.gated.down, self.out_norm)


def load_gated(
    source: Source, width: int, field: str = "intermediate_size", bias: bool = False, is_merged: bool = False
) -> Gated:
    """`field` is where the config states the width."""
    hidden, own = source.config.hidden_size, source.shard.divide(width, field)
    if is_merged:
        halves = [source.projection("gate_up_proj", 2 * width, hidden, span(own, 1, at)) for at in (0, width)]
    else:
        halves = [
            source.projection(name, width, hidden, span(own), bias) for name in ("gate_proj", "up_proj")
        ]
    down = source.summed_matrix("down_proj", width, span(own), bias)
    return Gated(source.matrix(*halves, gated=True), down, source.activation)


def load_mlp(layer: Source, bias: bool = False, is_merged: bool = False) -> Mlp:
    gated = load_gated(layer.under("mlp"), layer.config.intermediate_size, bias=bias, is_merged=is_merged)
    return Mlp(layer.norm("post_attention_layernorm"), gated)
