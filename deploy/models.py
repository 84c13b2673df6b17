"""Fetches what the settings name, so that a fault shows before Ray is up and no path is relative."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from headrace.actors.checks import check_configs
from headrace.model_entries import own_settings
from headrace.models.files import fetch_model, fetch_tokenizer
from headrace.models.kinds import check_kind
from headrace.models.lora.files import fetch_adapter
from headrace.models.pooling import read_pooling
from headrace.models.retrying import retry_download
from headrace.protocol.errors import StartupError
from headrace.settings import Settings
from headrace.text.template_source import NAMED, find_source
from headrace.text.tokenizer import Tokenizer

_DOWNLOAD_ATTEMPTS = 4  # few, since somebody waits, who may have no network at all


def locate_models(settings: Settings, progress: Callable[[str], None]) -> Settings:
    nodes_fetch = bool(settings.address)  # each node of an existing cluster downloads its own copy
    changes = _locate(settings, progress, nodes_fetch)
    entries = [locate_entry(settings, entry, progress, nodes_fetch) for entry in settings.models]
    return settings.model_copy(update=changes | {"models": entries})


def locate_entry(
    settings: Settings, entry: dict[str, Any], progress: Callable[[str], None], nodes_fetch: bool
) -> dict[str, Any]:
    """Of an added model."""
    own = settings.of_entry(entry).model_copy(update={"embedding_model": None, "rerank_model": None})
    return own_settings(entry) | _locate(own, progress, nodes_fetch)


def _locate(settings: Settings, progress: Callable[[str], None], nodes_fetch: bool) -> dict[str, Any]:
    """The settings that change."""
    changes: dict[str, Any] = {"served_model_name": settings.model_name}
    folders: dict[str, Path] = {}

    def is_fetched_by_nodes(source: str) -> bool:
        return nodes_fetch and not Path(os.path.expanduser(source)).exists()

    def locate(name: str, weights: bool = False) -> Path:
        source: str = getattr(settings, name)
        progress(f"Fetching the weights of {source}" if weights else f"Fetching {source}")
        if name == "tokenizer":
            fetch = partial(fetch_tokenizer, source)
        else:
            revision = settings.revision if name == "model" else None
            fetch = partial(fetch_model, source, weights, settings.trust_remote_code, revision)
        path = retry_download(fetch, _DOWNLOAD_ATTEMPTS, lambda why: progress(f"Fetching again: {why}"))
        if name != "tokenizer":
            check_kind(name, source, path)
            folders[name] = path
        changes[name] = source if is_fetched_by_nodes(source) else str(path.absolute())
        return path

    folder = locate("model")
    if is_fetched_by_nodes(settings.model):
        changes["revision"] = folder.name  # the commit, since their caches may differ on a branch
    tokenizer = Tokenizer(locate("tokenizer") if settings.tokenizer else folder, folder)
    if settings.chat_template and settings.chat_template not in NAMED:
        changes["chat_template"] = find_source(folder, "", settings.chat_template).jinja
    elif not settings.chat_template:
        find_source(folder, "", None, tokenizer.tekken)  # to refuse a chat format that we lack
    if settings.embedding_model:
        changes["served_embedding_model_name"] = settings.embedding_model_name or ""
        read_pooling(embedding := locate("embedding_model"))
        Tokenizer(embedding)
    if settings.rerank_model:
        changes["served_rerank_model_name"] = settings.rerank_model_name or ""
        Tokenizer(locate("rerank_model"))
    if settings.draft_model:
        own, drafts = (
            each.backend.get_vocab(False) for each in (tokenizer, Tokenizer(locate("draft_model")))
        )
        # Relatives may name their reserved tokens differently, which only costs a wrong guess.
        if len(own.items() & drafts.items()) < 0.99 * len(own):
            raise StartupError(f"--draft-model {settings.draft_model} does not have the model's vocabulary.")
    if settings.lora_modules:
        changes["lora_modules"] = {
            name: _locate_adapter(name, path) for name, path in settings.lora_modules.items()
        }
    if settings.kv_offloading_dir:
        changes["kv_offloading_dir"] = os.path.abspath(os.path.expanduser(settings.kv_offloading_dir))
    check_configs(settings, folders)
    # Last, so that no refusal waits for weights.
    for name in ("model", "embedding_model", "rerank_model", "draft_model"):
        if (source := getattr(settings, name)) and not is_fetched_by_nodes(source):
            locate(name, weights=True)
    return changes


def _locate_adapter(name: str, source: str) -> str:
    try:
        return str(fetch_adapter(source))
    except StartupError as error:
        raise StartupError(f"--lora-modules {name}: {error.message}") from None
