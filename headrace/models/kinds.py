"""Whether a checkpoint generates, embeds or reranks, by its configs alone. Needs no torch."""

import re
from pathlib import Path
from typing import Any

from headrace.models.files import is_in_hub_cache, model_name, read_json, read_scheme
from headrace.models.modules import read_model_settings, read_modules, read_text_config
from headrace.protocol.errors import StartupError

_ENCODER_TYPE = re.compile(r".*bert.*|mpnet|electra|longformer|ernie|big_bird|t5|mt5|umt5")
_ENCODER_CLASSES = ("ForMaskedLM", "EncoderModel")
_CLASSIFIER_CLASSES = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
_CHAT_NAME = re.compile(r"qwen3-[\d.]+b|chat|instruct", re.IGNORECASE)
_ADVICE = {
    "generator": "generates text: use it as --model",
    "embedder": "only embeds: use it as --embedding-model",
    "reranker": "is a reranker: use it as --rerank-model",
    "classifier": "is a classifier with several labels; --rerank-model needs a model with one",
}
_KINDS_OF_SETTING = {
    "model": ("generator",),
    "draft_model": ("generator",),
    "embedding_model": ("embedder", "generator"),
    "rerank_model": ("reranker",),
}


def check_kind(setting: str, source: str, folder: Path) -> None:
    """`source` is the value of `setting`, and `folder` has at least its configs."""
    if setting in ("embedding_model", "rerank_model") and (scheme := read_scheme(folder)):
        raise StartupError(
            f"--{setting.replace('_', '-')} {source} is quantized with {scheme.method}; use a plain one."
        )
    kind = _kind_of(folder)
    if kind in _KINDS_OF_SETTING[setting]:
        return
    has_pooling = any(module.kind == "Pooling" for module in read_modules(folder))
    if (
        setting == "rerank_model"
        and kind == "generator"
        and not has_pooling
        and _may_be_qwen3_reranker(folder)
    ):
        return
    advice = (
        "is an embedding model: use it as --embedding-model"
        if has_pooling and kind == "generator"
        else _ADVICE[kind]
    )
    raise StartupError(f"--{setting.replace('_', '-')} {source} {advice}.")


def is_sequence_classifier(config: dict[str, Any]) -> bool:
    """vLLM's recipe for Qwen3-Reranker names that class, though the weights are a language model's."""
    return _architecture(config).endswith("ForSequenceClassification") and not config.get(
        "is_original_qwen3_reranker"
    )


def _kind_of(folder: Path) -> str:
    """A decoder that was trained to embed is still a generator, since the engine can serve it."""
    config, text_config = read_json(folder / "config.json"), read_text_config(folder)
    modules = {module.kind for module in read_modules(folder)}
    is_cross_encoder = read_model_settings(folder).get("model_type") == "CrossEncoder"
    if is_sequence_classifier(config) and "Pooling" not in modules:
        return "reranker" if _count_labels(config) == 1 else "classifier"
    if is_cross_encoder or "LogitScore" in modules or config.get("is_original_qwen3_reranker"):
        return "reranker"
    if "Pooling" not in modules:
        if _architecture(config).endswith(_CLASSIFIER_CLASSES):
            return "classifier"
        if config.get("model_type") == "qwen3" and "reranker" in model_name(folder).lower():
            return "reranker"
    is_encoder = _ENCODER_TYPE.fullmatch(str(config.get("model_type"))) and not config.get("is_decoder")
    attends_both_ways = text_config.get("use_bidirectional_attention") is True or not config.get(
        "is_causal", True
    )
    if (is_encoder and not _architecture(config).endswith("ForCausalLM")) or attends_both_ways:
        return "embedder"
    return "embedder" if _architecture(config).endswith(_ENCODER_CLASSES) else "generator"


def _may_be_qwen3_reranker(folder: Path) -> bool:
    """Its files are a chat model's, so only its name tells. A copy in /model has lost that."""
    is_qwen3 = read_json(folder / "config.json").get("model_type") == "qwen3"
    return is_qwen3 and not is_in_hub_cache(folder) and not _CHAT_NAME.search(folder.name)


def _architecture(config: dict[str, Any]) -> str:
    return str(next(iter(config.get("architectures") or ()), ""))


def _count_labels(config: dict[str, Any]) -> int:
    """transformers leaves the default of two out of the file."""
    return int(config.get("num_labels") or len(config.get("id2label") or ()) or 2)
