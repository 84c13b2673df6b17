"""Where a family's layers get their weights: a rank's share of a checkpoint, loaded on a back end."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from headrace.models.checkpoint import Checkpoint, Index
from headrace.models.formats.rounding import quantize
from headrace.models.formats.stored import ALL, Stored
from headrace.models.lora.sites import Part, Sites
from headrace.models.rotary import rotary_table, short_context
from headrace.models.sharding import WHOLE, Shard
from headrace.ops.interface import Backend
from headrace.ops.memory import release_free_memory
from headrace.ops.parts import Activation, Stacked, Weights
from headrace.ops.quantized import Weight, stack
from headrace.protocol.errors import StartupError

if TYPE_CHECKING:
    from headrace.models.config import Config

_LARGE_MATRIX = 1 << 18  # numbers, from which the copies that loading leaves in the heap add up
_ACTIVATIONS = {"silu": Activation.SILU, "gelu_pytorch_tanh": Activation.GELU}


def read_activation(config: "Config") -> Activation | None:
    """None for one that has no kernel. A converted config can keep a field that its class never reads."""
    is_renamed = hasattr(type(config), "hidden_activation")
    return _ACTIVATIONS.get(config.hidden_activation if is_renamed else config.hidden_act)


class Projection(NamedTuple):
    weight: Weight
    bias: Tensor | None = None
    part: Part | None = None  # what it is of its module, where adapters may add to it

    def take(self, rows: Tensor | slice) -> "Projection":
        bias, part = None if self.bias is None else self.bias[rows], self.part and self.part.take_rows(rows)
        return Projection(self.weight[rows], bias, part)


@dataclass(frozen=True, slots=True)
class Source:
    """Names are those of a bare text model, under `prefix`. Shapes are those of the whole model."""

    config: "Config"
    checkpoint: Checkpoint
    backend: Backend
    max_model_len: int
    shard: Shard = WHOLE
    wants_prediction_head: bool = False
    quantize: str | None = None  # the setting
    sites: Sites | None = None  # if it is to take adapters
    prefix: str = ""
    norm_offset: float = 0.0  # 1 where a norm multiplies by one plus its weight
    epsilon_factor: float = 1.0
    # All the sources of one model share these.
    products: list[int] = field(default_factory=list)  # a token's multiplications in each matrix so far
    routed: list[tuple[int, float]] = field(default_factory=list)  # those in experts, and the share chosen
    _rotaries: dict[str, Weights] = field(default_factory=dict)

    def under(self, name: str) -> "Source":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def layers(self) -> list["Source"]:
        return [self.under(f"layers.{index}") for index in range(self.config.num_hidden_layers)]

    @property
    def activation(self) -> Activation:
        activation = read_activation(self.config)
        assert activation is not None
        return activation

    def __contains__(self, name: str) -> bool:
        return self.stored_name(name) in self.checkpoint

    def stored_name(self, name: str) -> str:
        return self.checkpoint.find(self.prefix + name)

    def read(self, name: str, *shape: int, part: Index = ()) -> Tensor:
        return self.checkpoint.read(self.stored_name(name), *shape, part=part)

    def has_matrix(self, name: str) -> bool:
        return Stored(self.checkpoint, self.prefix + name).exists

    def is_quantized(self, name: str) -> bool:
        return Stored(self.checkpoint, self.prefix + name).is_quantized

    def weight(self, name: str, outputs: int, inputs: int, rows: slice = ALL, columns: slice = ALL) -> Weight:
        """A part of the matrix of the module `name`, or of this one, in the checkpoint's format."""
        return Stored(self.checkpoint, (self.prefix + name).rstrip("."), outputs, inputs, rows).load(columns)

    def part(self, name: str, outputs: int, inputs: int) -> Part:
        """The whole matrix of the module `name`, or of this one."""
        return Part.whole((self.prefix + name).rstrip("."), outputs, inputs)

    def expert_weight(
        self,
        name: str,
        shape: tuple[int, int, int],
        number: int,
        rows: slice,
        columns: slice,
        is_transposed: bool = False,
    ) -> Weight:
        """A part of one matrix in a stack of `shape`, [experts, outputs, inputs].

        `is_transposed`: its plain tensor is stored as [experts, inputs, outputs].
        """
        count, outputs, inputs = shape
        stored = Stored(
            self.checkpoint, self.prefix + name, outputs, inputs, rows, count, number, is_transposed
        )
        return stored.load(columns)

    def norm(self, name: str, size: int | None = None, epsilon: float | None = None) -> Weights:
        weight = self.read(f"{name}.weight", size or self.config.hidden_size)
        return self.norm_of(weight.float() + self.norm_offset, epsilon)

    def norm_of(self, weight: Tensor, epsilon: float | None = None) -> Weights:
        return self.backend.load_norm(weight, epsilon or self.config.rms_norm_eps * self.epsilon_factor)

    def projection(
        self, name: str, outputs: int, inputs: int, rows: slice = ALL, bias: bool = False
    ) -> Projection:
        weight = self.weight(name, outputs, inputs, rows)
        part = self.part(name, outputs, inputs).take_rows(rows) if self.sites else None
        return Projection(weight, self.read(f"{name}.bias", outputs, part=(rows,)) if bias else None, part)

    def matrix(self, *projections: Projection, gated: bool = False, is_vocabulary: bool = False) -> Weights:
        """Projections of one input, stacked."""
        if math.prod(projections[0].weight.shape) >= _LARGE_MATRIX:
            release_free_memory()
        weights = stack([quantize(each.weight, self.quantize, is_vocabulary) for each in projections])
        self.products.append(sum(math.prod(each.shape) for each in weights))
        biases: Sequence[Tensor | None] = [None] * len(weights)
        if stated := [each.bias for each in projections if each.bias is not None]:
            own = [
                stated[0].new_zeros(len(weight)) if bias is None else bias for weight, bias, _ in projections
            ]
            biases = torch.cat(own).split([len(each) for each in weights])
        if len(weights) == 1:  # an adapter adds before the activation, so that is not fused then
            matrix = self.backend.load_matrix(weights[0], biases[0], gated and not self.sites)
        else:
            matrix = Stacked(tuple(map(self.backend.load_matrix, weights, biases)))
        if self.sites and not is_vocabulary and (parts := [each.part for each in projections if each.part]):
            self.sites.add_stacked(matrix, parts)
        return matrix

    def summed_matrix(self, name: str, inputs: int, columns: slice, bias: bool = False) -> Weights:
        """Back to the hidden size. The ranks' results are summed, so only the first adds the bias."""
        hidden = self.config.hidden_size
        weight = self.weight(name, hidden, inputs, columns=columns)
        adds_bias = bias and self.shard.rank == 0
        part = self.part(name, hidden, inputs).take_columns(columns)
        return self.matrix(Projection(weight, self.read(f"{name}.bias", hidden) if adds_bias else None, part))

    def rotary(
        self,
        layer_type: str = "full_attention",
        is_partial: bool = False,
        axes: Callable[[int], Tensor] | None = None,
    ) -> Weights:
        """One for each type of layer. `axes` takes the number of frequencies."""
        if axes and short_context(self.config, self.max_model_len):
            raise StartupError("Rotary scaling 'longrope' is not supported beside multimodal positions.")
        if layer_type not in self._rotaries:
            table = rotary_table(self.config, layer_type, is_partial, self.max_model_len)
            self._rotaries[layer_type] = self.backend.load_rotary(
                table, axes(table.shape[1] // 2) if axes else None
            )
        return self._rotaries[layer_type]

    def window(self, layer_type: str = "sliding_attention") -> int:
        """0 for a layer that sees the whole context."""
        window = self.config.sliding_window if layer_type == "sliding_attention" else None
        return window if window and window < self.max_model_len else 0
