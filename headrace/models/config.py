"""Reads a transformers config."""

from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from headrace.models.families import FAMILIES, WRAPPERS
from headrace.models.files import read_json
from headrace.models.source import read_activation
from headrace.protocol.errors import StartupError

Config = Any  # a transformers PreTrainedConfig

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "moe_intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "decoder_sparse_step",
    "kv_lora_rank",
    "linear_conv_kernel_dim",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "residual_multiplier",
    "logits_scaling",
)


def read_whole_config(folder: Path, trust_remote_code: bool = False) -> Config:
    """A model's own code is used only for a type that transformers lacks."""
    stated = read_json(folder / "config.json")
    is_remote = "auto_map" in stated and stated.get("model_type") not in CONFIG_MAPPING
    if is_remote and not trust_remote_code:
        raise StartupError("The model needs its own code. If you trust that, pass --trust-remote-code.")
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=is_remote)
    except Exception as error:  # its validators raise many kinds
        cause = " ".join(str(error).split())[:400]
        raise StartupError(f"{folder / 'config.json'} is not usable: {cause}") from None


def read_config(folder: Path, trust_remote_code: bool = False) -> Config:
    """The text model's."""
    config = read_whole_config(folder, trust_remote_code)
    if config.model_type in WRAPPERS:
        config = _unwrap(config)
    both_ways = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if both_ways or not getattr(config, "is_causal", True):
        raise StartupError(f"This {config.model_type} model attends both ways: use it as --embedding-model.")
    if config.model_type in FAMILIES:
        stated = vars(config)  # an attribute raises where the layers differ in it
        if stated.get("head_dim") is None:
            config.head_dim = config.hidden_size // max(config.num_attention_heads, 1)
        for name in _SIZES:
            is_read = name == "head_dim" or hasattr(type(config), name)
            if is_read and stated.get(name) is not None and stated[name] <= 0:
                raise StartupError(f"In {folder / 'config.json'}, {name} must be positive.")
    return config


def _unwrap(whole: Config) -> Config:
    """The text model's config, with what its layers need to know of the whole."""
    text = whole.text_config
    text.tie_word_embeddings = whole.tie_word_embeddings
    text.image_token_id = getattr(whole, "image_token_id", None)
    text.num_deep_features = len(getattr(whole.vision_config, "deepstack_visual_indexes", ()))
    return text


def is_fused(config: Config) -> bool:
    return config.model_type in FAMILIES and read_activation(config) is not None
