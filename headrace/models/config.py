"""Turns a transformers config into the fused decoder's sizes."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headrace.ops.interface import Geometry
from headrace.protocol.errors import StartupError

Config = Any  # a transformers PreTrainedConfig
_FIXED_ROTARY_TYPES = ("default", "linear", "llama3", "yarn", "longrope")
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)


def read_config(folder: Path) -> Config:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its validators raise many kinds
        raise StartupError(
            f"{folder / 'config.json'} is not usable: {' '.join(str(error).split())}"
        ) from None
    if config.hidden_act != "silu":
        raise StartupError(f"The activation {config.hidden_act!r} is not supported.")
    for name in _SIZES:
        if getattr(config, name) <= 0:
            raise StartupError(f"In {folder / 'config.json'}, {name} must be positive.")
    if config.num_attention_heads % config.num_key_value_heads:
        raise StartupError("num_attention_heads must be a multiple of num_key_value_heads.")
    return config


def read_geometry(config: Config, max_model_len: int) -> Geometry:
    return Geometry(
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        norm_epsilon=config.rms_norm_eps,
        attention_scale=config.head_dim**-0.5,
        rotary=_rotary_table(config, max_model_len),
    )


def even_position(config: Config) -> float:
    """The position at which a token's attention takes as many multiplications as its matrix products."""
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    return float(config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size) / (2 * queries))


def _rotary_table(config: Config, length: int) -> torch.Tensor:
    """The factors are chosen once, for `length`: a cached key must not depend on what follows it."""
    kind = config.rope_parameters["rope_type"]
    if kind not in _FIXED_ROTARY_TYPES:
        raise StartupError(
            f"Rotary scaling {kind!r} is not supported; these are: {', '.join(_FIXED_ROTARY_TYPES)}."
        )
    if kind == "default":
        exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
        frequencies, factor = 1 / config.rope_parameters["rope_theta"] ** exponents, 1.0
    else:
        frequencies, factor = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length)
    if 2 * len(frequencies) != config.head_dim:
        raise StartupError("Rotary embeddings that cover only part of a head are not supported.")
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies).double()
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * float(factor)).float()
