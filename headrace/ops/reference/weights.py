"""Weights as plain tensors, and the arithmetic that several operations share."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from headrace.ops.parts import Activation
from headrace.ops.quantized import Weight

CLAMP_LIMIT, CLAMP_SLOPE = 7.0, 1.702  # of `Activation.CLAMPED_SILU`
_WEIGHTS_AT_A_TIME = 1 << 24


class Matrix(NamedTuple):
    weight: Weight
    bias: Tensor | None


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


class Rotary(NamedTuple):
    table: Tensor
    axes: Tensor  # int32, one for each frequency


class Experts(NamedTuple):
    """An `Expert`'s tensors, with a first axis for the experts."""

    gate_up: Weight
    down: Weight
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


def multiply(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """A quantized matrix is expanded for this product alone, a part at a time. The rows are not rounded."""
    if isinstance(weight, Tensor):
        return functional.linear(x, weight.to(x.dtype), bias)
    step = max(_WEIGHTS_AT_A_TIME // weight.num_columns, 1)
    parts = (slice(start, start + step) for start in range(0, len(weight), step))
    products = [
        multiply(x, weight[rows].dequantize(), None if bias is None else bias[rows]) for rows in parts
    ]
    return torch.cat(products, dim=-1)


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return norm.weight * functional.rms_norm(x.float(), x.shape[-1:], eps=norm.epsilon).to(x.dtype)


def activate(gate: Tensor, value: Tensor, activation: Activation) -> Tensor:
    match activation:
        case Activation.SILU:
            return functional.silu(gate) * value
        case Activation.GELU:
            return functional.gelu(gate, approximate="tanh") * value
        case Activation.SIGMOID:
            return gate.sigmoid() * value
        case Activation.CLAMPED_SILU:
            gate, value = gate.clamp(max=CLAMP_LIMIT), value.clamp(-CLAMP_LIMIT, CLAMP_LIMIT)
            return gate * torch.sigmoid(CLAMP_SLOPE * gate) * (value + 1)
