"""A gated delta net, which stands in for attention with a state of a fixed size."""

from dataclasses import dataclass

import torch

from headrace.models.layers.base import Pass, Sublayer
from headrace.models.sharding import span
from headrace.models.source import Projection, Source
from headrace.ops.interface import Rows
from headrace.ops.parts import Activation, DeltaNet, Weights
from headrace.protocol.errors import StartupError


@dataclass(frozen=True)
class Recurrence(Sublayer):
    norm: Weights
    inputs: Weights  # [queries | keys | values | z | b | a]
    net: DeltaNet
    out: Weights

    def __call__(self, run: Pass, x: Rows) -> Rows:
        heads = run.ops.recur(run.ops.linear(x, self.norm, self.inputs), self.net, run.caches[self.net])
        x, heads = run.after_store(self.net, x, heads)
        return run.ops.add_linear(x, heads, self.out)

    @property
    def cached(self) -> DeltaNet:
        return self.net


def load_delta_net(layer: Source, is_grouped: bool) -> Recurrence:
    """`is_grouped`: the checkpoint's input matrices have each key head's rows together."""
    config, source, load_vector = layer.config, layer.under("linear_attn"), layer.backend.load_vector
    num_keys, key_size = config.linear_num_key_heads, config.linear_key_head_dim
    num_values, value_size = config.linear_num_value_heads, config.linear_value_head_dim
    if num_values % num_keys:
        raise StartupError("linear_num_value_heads must be a multiple of linear_num_key_heads.")
    if layer.activation != Activation.SILU:
        raise StartupError(f"A delta net needs the activation silu, not {config.hidden_act}.")
    own_keys = layer.shard.divide(num_keys, "linear_num_key_heads")
    own_values = layer.shard.divide(num_values, "linear_num_value_heads")
    hidden, width, group = config.hidden_size, config.linear_conv_kernel_dim, num_values // num_keys
    key_rows, value_rows = num_keys * key_size, num_values * value_size
    num_channels = 2 * key_rows + value_rows
    channels = [
        span(own_keys, key_size),
        span(own_keys, key_size, key_rows),
        span(own_values, value_size, 2 * key_rows),
    ]

    def ungroup(name: str, *sizes: int) -> list[Projection]:
        whole = source.projection(name, num_keys * sum(sizes), hidden, span(own_keys, sum(sizes)))
        rows = torch.arange(len(whole.weight)).view(len(own_keys), -1)
        return [whole.take(each.flatten()) for each in rows.split(sizes, 1)]

    if is_grouped:
        inputs = ungroup("in_proj_qkvz", key_size, key_size, group * value_size, group * value_size)
        inputs += ungroup("in_proj_ba", group, group)
    else:
        inputs = [source.projection("in_proj_qkv", num_channels, hidden, rows) for rows in channels]
        inputs.append(source.projection("in_proj_z", value_rows, hidden, span(own_values, value_size)))
        inputs += [
            source.projection(f"in_proj_{name}", num_values, hidden, span(own_values)) for name in "ba"
        ]

    convolution = torch.cat(
        [source.read("conv1d.weight", num_channels, 1, width, part=(rows,)) for rows in channels]
    )
    net = DeltaNet(
        num_key_heads=len(own_keys),
        num_value_heads=len(own_values),
        key_size=key_size,
        value_size=value_size,
        width=width,
        convolution=load_vector(convolution[:, 0].T.contiguous()),
        decay_rates=load_vector(-source.read("A_log", num_values, part=(span(own_values),)).float().exp()),
        decay_biases=load_vector(source.read("dt_bias", num_values, part=(span(own_values),))),
        norm=source.norm_of(source.read("norm.weight", value_size)),  # with no offset
    )
    out = source.summed_matrix("out_proj", value_rows, span(own_values, value_size))
    return Recurrence(layer.norm("input_layernorm"), source.matrix(*inputs), net, out)
