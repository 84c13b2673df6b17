"""Reads a transformers config."""

import logging
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, __version__

from headrace.models.families import FAMILIES, WRAPPERS
from headrace.models.files import read_json
from headrace.models.overrides import ROTARY_FIELDS
from headrace.models.source import read_activation
from headrace.protocol.errors import StartupError

Config = Any  # a transformers PreTrainedConfig

logger = logging.getLogger(__name__)

UNSTATED_CONTEXT = 2048
_LONGEST_CONTEXT = 2**24  # float32 tells no further positions apart
_OPTIONAL_FIELDS = ("head_dim", "partial_rotary_factor", "is_causal")  # read where a config has them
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
    kind = stated.get("model_type")
    is_remote = str(kind) not in CONFIG_MAPPING
    if is_remote and "auto_map" not in stated:
        raise StartupError(
            f"Neither Headrace nor transformers {__version__} knows the model_type {kind!r} "
            f"in {folder / 'config.json'}."
        )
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


def check_fields(folder: Path, overrides: dict[str, Any], trust_remote_code: bool = False) -> None:
    """A misspelt override would change nothing, and say nothing."""

    def check(config: Config, stated: dict[str, Any], changes: dict[str, Any]) -> None:
        known = {*ROTARY_FIELDS, *_OPTIONAL_FIELDS, *dir(config), *config.attribute_map}
        known |= {*stated, *(stated.get("text_config") or ())}
        for name, value in changes.items():
            if name not in known:
                raise StartupError(f"A {config.model_type} config has no field {name!r}.")
            if name in config.sub_configs and isinstance(value, dict) and getattr(config, name):
                check(getattr(config, name), stated.get(name) or {}, value)

    check(read_whole_config(folder, trust_remote_code), read_json(folder / "config.json"), overrides)


def _unwrap(whole: Config) -> Config:
    """The text model's config, with what its layers need to know of the whole."""
    text = whole.text_config
    text.tie_word_embeddings = whole.tie_word_embeddings
    text.image_token_id = getattr(whole, "image_token_id", None)
    text.num_deep_features = len(getattr(whole.vision_config, "deepstack_visual_indexes", ()))
    return text


def choose_context(config: Config, max_model_len: int | None) -> int:
    """`max_model_len` is the setting."""
    text = config.get_text_config()
    context = getattr(text, "max_position_embeddings", None) or max_model_len or UNSTATED_CONTEXT
    rotary = getattr(text, "rope_parameters", None) or {}
    rotary = rotary.get("full_attention") or rotary
    if is_yarn := rotary.get("rope_type") == "yarn":
        context = max(context, _yarn_context(rotary))
    if max_model_len is None or max_model_len <= context:
        return int(max_model_len or context)
    excess = f"--max-model-len {max_model_len} is above the model's context of {context}."
    # Qwen3-VL's card asks for a million tokens on 786,432 positions.
    if not (is_yarn and "mrope_section" in rotary and max_model_len <= 2 * context):
        raise StartupError(excess)
    logger.warning("%s That suits only prompts of images, which take fewer positions than tokens.", excess)
    return max_model_len


def _yarn_context(rotary: dict[str, Any]) -> int:
    """Without a factor, transformers takes it from `max_position_embeddings`."""
    factor, original = rotary.get("factor") or 1, rotary["original_max_position_embeddings"]
    if not (isinstance(factor, int | float) and factor >= 1 and factor * original <= _LONGEST_CONTEXT):
        raise StartupError(
            f"YaRN's factor must be at least 1, for a context of at most {_LONGEST_CONTEXT:,}; "
            f"it is {factor!r}."
        )
    return int(factor * original)


def is_fused(config: Config) -> bool:
    return config.model_type in FAMILIES and read_activation(config) is not None
