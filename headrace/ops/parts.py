"""What a model tells a back end about its layers. `Weights` are what that back end's `load_*` returned."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor

from headrace.ops.lora import Site
from headrace.ops.quantized import Weight
from headrace.ops.table import RECURRENT, Retention

Weights = Any


class Activation(IntEnum):
    """How a gate `g` lets a value `u` through."""

    SILU = 0  # silu(g) * u
    GELU = 1  # gelu(g) * u, in its tanh approximation
    SIGMOID = 2  # sigmoid(g) * u
    CLAMPED_SILU = 3  # g * sigmoid(1.702 g) * (u + 1), with g at most 7 and u within 7 of zero


@dataclass(frozen=True, slots=True, eq=False)
class Heads:
    """One layer's attention."""

    num_heads: int
    num_kv_heads: int
    size: int  # of a query and of a key
    scale: float
    rotary: Weights
    window: int = 0  # how many positions a query sees, its own included; 0 for all
    cap: float = 0.0  # scores become cap * tanh(score / cap); 0 leaves them as they are
    # Over each head, before the rotary.
    query_norm: Weights | None = None
    key_norm: Weights | None = None
    value_norm: Weights | None = None
    sinks: Weights | None = None  # a vector: each head's further score, unscaled, which has no value
    # Latent attention has one key head, and a value is the last so many numbers of its key. They are
    # cached once, and `key_norm` covers them alone.
    latent_size: int = 0
    hides_first: bool = False  # position 0 is seen only by itself: a prediction head has no input there

    @property
    def value_size(self) -> int:
        return self.latent_size or self.size

    @property
    def retention(self) -> Retention:
        return Retention(self.window)


@dataclass(frozen=True, slots=True, eq=False)
class DeltaNet:
    """One layer's gated delta net. `reference/delta_net.py` defines it."""

    num_key_heads: int
    num_value_heads: int  # a multiple of them; neighbours share a key head
    key_size: int
    value_size: int
    width: int  # of the convolution
    convolution: Weights  # a vector, [width, channels] flattened; the oldest input's weights first
    decay_rates: Weights  # a vector: -exp(A_log) of each value head
    decay_biases: Weights  # a vector: dt_bias
    norm: Weights  # over each value head's output

    @property
    def num_channels(self) -> int:
        """Queries, keys and values, which pass the convolution."""
        return 2 * self.num_key_heads * self.key_size + self.num_value_heads * self.value_size

    @property
    def retention(self) -> Retention:
        return RECURRENT


@dataclass(frozen=True, slots=True, eq=False)
class SavedRows:
    """A row for each position, which only the next position reads."""

    size: int

    @property
    def retention(self) -> Retention:
        return Retention(window=2)


Stateful = Heads | DeltaNet | SavedRows  # the parts that have a cache


@dataclass(frozen=True, slots=True)
class Router:
    """Chooses each row's experts, in float32. `reference/experts.py` defines it."""

    matrix: Weights  # a vector, [experts, hidden] flattened
    num_experts: int
    top_k: int
    bias: Weights | None = None  # a vector, added to the logits
    sigmoid: bool = False  # scores each expert by itself, in place of a softmax
    choice_bias: Weights | None = None  # a vector, added to the scores only to choose
    # The experts lie in groups, and are chosen from the `top_groups` whose two best sum highest.
    num_groups: int = 1
    top_groups: int = 1
    renormalize: bool = True  # the chosen scores, to a sum of one
    scales: Weights | None = None  # a vector: each expert's factor on its final weight
    site: Site | None = None  # where adapters add to the logits


class Stacked(NamedTuple):
    """Matrices of one input that differ in format. Gated, there are two: the gate, and the up rows."""

    matrices: tuple[Weights, ...]


class Expert(NamedTuple):
    """As read from a checkpoint. Matrices are [outputs, inputs]."""

    gate_up: Weight  # the gate's rows, then as many up rows
    down: Weight
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
