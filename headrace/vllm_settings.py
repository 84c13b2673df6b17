"""vLLM's settings. Each is one of ours by another name, changes no answer, or is refused by name."""

import json
import logging
from typing import Any, NamedTuple

from headrace.protocol.errors import StartupError

logger = logging.getLogger(__name__)


class Limit(NamedTuple):
    """The values that say what Headrace does anyway, and what to know about any other."""

    advice: str
    accepted: tuple[str, ...] = ()


_RENAMED = {
    "model_tag": "model",
    "tensor_parallel_size": "tensor_parallel",
    "data_parallel_size": "replicas",
    "api_server_count": "gateways",
}
_OVERRIDES = ("rope_scaling", "rope_theta")  # each is that field of hf_overrides
# They tune parts of vLLM that Headrace does not have, or turn on what is always on.
_IGNORED_SWITCHES = (
    "async_scheduling",
    "calculate_kv_scales",
    "disable_cascade_attn",
    "disable_custom_all_reduce",
    "disable_fastapi_docs",
    "disable_frontend_multiprocessing",
    "disable_log_requests",
    "disable_log_stats",
    "disable_mm_preprocessor_cache",
    "disable_uvicorn_access_log",
    "enable_chunked_prefill",
    "enable_expert_parallel",
    "enable_log_requests",
    "enable_prompt_tokens_details",
    "enable_reasoning",
    "enable_request_id_headers",
    "enable_sleep_mode",
    "enable_tokenizer_info_endpoint",
    "enforce_eager",
    "fully_sharded_loras",
    "use_tqdm_on_load",
    "use_v2_block_manager",
)
_IGNORED_VALUES = (
    "attention_backend",
    "block_size",
    "collect_detailed_traces",
    "compilation_config",
    "distributed_executor_backend",
    "guided_decoding_backend",
    "limit_mm_per_prompt",
    "long_prefill_token_threshold",
    "max_cpu_loras",
    "max_cudagraph_capture_size",
    "max_log_len",
    "max_parallel_loading_workers",
    "max_seq_len_to_capture",
    "mm_encoder_tp_mode",
    "mm_processor_cache_gb",
    "mm_processor_cache_type",
    "num_scheduler_steps",
    "prefix_caching_hash_algo",
    "safetensors_load_strategy",
    "scheduling_policy",
    "seed",
    "swap_space",
    "uvicorn_log_level",
)
_OTHER_MODELS = "use --embedding-model or --rerank-model for those kinds of model"
_BEHIND_A_PROXY = "put a proxy in front"
_ON, _OFF = ("true",), ("false",)
_LIMITED_SWITCHES = {
    "enable_prefix_caching": Limit("the cache is always on; a request's own `cache_salt` keeps it cold", _ON),
    "enable_auto_tool_choice": Limit('calls are always parsed; send `tool_choice: "none"`', _ON),
    "enable_force_include_usage": Limit("send `stream_options.include_usage`", _OFF),
    "enable_prompt_embeds": Limit("prompts are text or token ids", _OFF),
    "disable_sliding_window": Limit("a model's windows always apply", _OFF),
    "return_tokens_as_token_ids": Limit("send the request field of that name", _OFF),
    "skip_tokenizer_init": Limit("a model needs its tokenizer", _OFF),
}
_LIMITED_VALUES = {
    "allowed_local_media_path": Limit("send images as data: URLs", ("",)),
    "chat_template_content_format": Limit("it follows from the model", ("auto", "string")),
    "code_revision": Limit("a model's code comes from its --revision"),
    "config_format": Limit("Headrace reads transformers' config.json", ("auto", "hf", "mistral")),
    "convert": Limit(_OTHER_MODELS, ("auto", "none")),
    "cpu_offload_gb": Limit("raise --tensor-parallel-size", ("0", "0.0")),
    "default_chat_template_kwargs": Limit("send `chat_template_kwargs`"),
    "device": Limit("use --backend", ("auto",)),
    "download_dir": Limit("set HF_HUB_CACHE"),
    "generation_config": Limit("use --override-generation-config", ("auto",)),
    "hf_token": Limit("set HF_TOKEN"),
    "kv_cache_memory_bytes": Limit("use --kv-cache-tokens"),
    "kv_transfer_config": Limit("use --prefill-replicas or --kv-offloading-size"),
    "kv_offloading_backend": Limit("offloading is built in", ("native",)),
    "load_format": Limit("Headrace reads safetensors", ("auto", "safetensors", "mistral")),
    "logprobs_mode": Limit("logprobs are those of the raw logits", ("raw_logprobs",)),
    "lora_dtype": Limit("adapters take the model's format", ("auto",)),
    "max_logprobs": Limit("the most is 20", tuple(map(str, range(21)))),
    "mm_processor_kwargs": Limit("send an image's `detail`", ("{}",)),
    "model_impl": Limit("use --backend transformers", ("auto", "vllm")),
    "num_gpu_blocks_override": Limit("use --kv-cache-tokens"),
    "pipeline_parallel_size": Limit("use --tensor-parallel-size", ("1",)),
    "pooler_config": Limit("pooling follows from the model's sentence-transformers files"),
    "response_role": Limit("replies have the role assistant", ("assistant",)),
    "root_path": Limit(_BEHIND_A_PROXY),
    "runner": Limit(_OTHER_MODELS, ("auto", "generate")),
    "speculative_config": Limit("use --mtp, or use --draft-model and send `speculative` in requests"),
    "ssl_ca_certs": Limit(_BEHIND_A_PROXY),
    "ssl_certfile": Limit(_BEHIND_A_PROXY),
    "ssl_keyfile": Limit(_BEHIND_A_PROXY),
    "structured_outputs_config": Limit("there is one grammar engine, with no settings", ("{}",)),
    "task": Limit(_OTHER_MODELS, ("auto", "generate")),
    "tokenizer_mode": Limit("the tokenizer's files tell its kind", ("auto", "hf", "mistral")),
    "tokenizer_revision": Limit("download that revision, and give its folder to --tokenizer"),
    "uds": Limit("use --host and --port"),
}
_LIMITS = _LIMITED_SWITCHES | _LIMITED_VALUES
SWITCHES = (*_IGNORED_SWITCHES, *_LIMITED_SWITCHES)
VALUED = (*_RENAMED, *_OVERRIDES, *_IGNORED_VALUES, *_LIMITED_VALUES)


def from_vllm(given: dict[str, Any]) -> dict[str, Any]:
    """The same settings, with only Headrace's names."""
    settings = {name: value for name, value in given.items() if name not in (*SWITCHES, *VALUED)}
    for name, value in given.items():
        if name in _RENAMED and str(settings.setdefault(_RENAMED[name], value)) != str(value):
            theirs = "The MODEL argument" if name == "model_tag" else flag(name)
            raise StartupError(f"{theirs} and {flag(_RENAMED[name])} are one setting, and they differ.")
        if name in _LIMITS and str(value).lower() not in _LIMITS[name].accepted:
            raise StartupError(_refusal(name, value))
    if ignored := [flag(name) for name in given if name in (*_IGNORED_SWITCHES, *_IGNORED_VALUES)]:
        logger.warning("These flags of vLLM have no effect here: %s.", ", ".join(ignored))
    if fields := {name: _parsed(name, given[name]) for name in _OVERRIDES if name in given}:
        overrides = _parsed("hf_overrides", settings.get("hf_overrides", {}))
        settings["hf_overrides"] = overrides | fields if isinstance(overrides, dict) else overrides
    return _without_lists(settings)


def _parsed(name: str, value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise StartupError(f"{flag(name)} is not valid JSON: {error}.") from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _refusal(name: str, value: Any) -> str:
    """It never quotes the value, which may be a secret."""
    limit = _LIMITS[name]
    if name in SWITCHES:
        return f"{flag(f'no_{name}' if value is False else name)} is not supported: {limit.advice}."
    return f"{flag(name)} is not supported{' with that value' if limit.accepted else ''}: {limit.advice}."


def _without_lists(settings: dict[str, Any]) -> dict[str, Any]:
    """vLLM takes several of these two."""
    if isinstance(keys := settings.get("api_key"), list) and keys:
        if keys[1:] and "api_keys" in settings:
            raise StartupError("Give several keys either to --api-key or to --api-keys.")
        settings |= {"api_key": keys[0]} | ({"api_keys": keys[1:]} if keys[1:] else {})
    if isinstance(names := settings.get("served_model_name"), list):
        if len(names) != 1:
            raise StartupError("--served-model-name takes one name.")
        settings["served_model_name"] = names[0]
    return settings
