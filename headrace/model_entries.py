"""The entries of the setting `models`: which settings one may have, and which it takes from the top level."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from headrace.protocol.errors import StartupError
from headrace.setting_types import JsonObjects
from headrace.vllm_settings import from_vllm

# The settings that an entry of `models` may have. These it has only if it states them.
OF_ONE_MODEL = frozenset(
    {
        "model",
        "revision",
        "hf_overrides",
        "served_model_name",
        "tokenizer",
        "chat_template",
        "tool_call_parser",
        "reasoning_parser",
        "draft_model",
        "mtp",
        "enable_lora",
        "lora_modules",
        "replicas",
        "max_replicas",
        "prefill_replicas",
        "tensor_parallel",
        "quantize",
        "quantization",
        "max_model_len",
        "kv_cache_tokens",
        "override_generation_config",
    }
)
# These it takes from the top level otherwise.
_INHERITED = frozenset(
    {
        "trust_remote_code",
        "max_loras",
        "max_lora_rank",
        "scale_up_delay_s",
        "scale_down_delay_s",
        "num_gpus",
        "gpu_memory_utilization",
        "backend",
        "dtype",
        "repeatable",
        "cpu_variant",
        "threads",
        "max_prompt_ratio",
        "kv_cache_dtype",
        "kv_offloading_size",
        "kv_offloading_dir",
        "kv_offloading_dir_size",
        "kv_transfer",
        "prefill_min_tokens",
        "max_num_seqs",
        "max_num_batched_tokens",
        "target_step_ms",
        "context_ttl_s",
    }
)


class _Entries(BaseModel):
    models: JsonObjects


def own_settings(entry: dict[str, Any]) -> dict[str, Any]:
    """An entry of `models`, with Headrace's names. A setting that is None is not inherited."""
    own = from_vllm(spelled_plainly(entry)) | {name: None for name, value in entry.items() if value is None}
    if others := own.keys() - OF_ONE_MODEL - _INHERITED:
        raise StartupError(f"`{min(others):.100}` is not a setting of one model.")
    if "model" not in own:
        raise StartupError("Each entry needs a `model`.")
    return own


def with_entries(merged: dict[str, Any], fields: Mapping[str, FieldInfo]) -> dict[str, Any]:
    """Without a `model`, the first entry is the main one. The others inherit nothing from it."""
    entries = [own_settings(spelled_plainly(each)) for each in _Entries(models=merged["models"]).models]
    if "model" in merged or not entries:
        return {"models": entries}
    first = entries.pop(0)
    kept = {name: merged.get(name, fields[name].default) for name in first.keys() & _INHERITED}
    return first | {"models": [kept | entry for entry in entries]}


def spelled_plainly(content: dict[Any, Any]) -> dict[str, Any]:
    return {str(name).replace("-", "_"): value for name, value in content.items() if value is not None}
