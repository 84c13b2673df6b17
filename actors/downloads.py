"""Each deployment first downloads all that it will load, and waits out a Hub that fails meanwhile."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from headrace.actors.checks import check_configs
from headrace.models.files import fetch_model, fetch_tokenizer
from headrace.models.kinds import check_kind
from headrace.models.retrying import retry_download
from headrace.settings import Settings

logger = logging.getLogger("ray.serve.headrace.downloads")  # so that it reaches Serve's log of the actor

_ATTEMPTS = 25  # ten minutes of waits


async def download_for_gateway(settings: Settings) -> None:
    await _download_text(settings)
    for name in ("embedding_model", "rerank_model"):
        if getattr(settings, name):
            await _download_configs(settings, name)


async def download_for_replica(settings: Settings) -> None:
    folders = {"model": await _download_text(settings)}
    if settings.draft_model:
        folders["draft_model"] = await _download_configs(settings, "draft_model")
    await asyncio.to_thread(check_configs, settings, folders)
    code = settings.trust_remote_code
    await _download(partial(fetch_model, settings.model, code=code, revision=settings.revision))
    if settings.draft_model:
        await _download(partial(fetch_model, settings.draft_model, code=code))


async def download_for_embedder(settings: Settings) -> None:
    await _download_encoder(settings, "embedding_model")


async def download_for_reranker(settings: Settings) -> None:
    await _download_encoder(settings, "rerank_model")


async def _download_encoder(settings: Settings, name: str) -> None:
    await asyncio.to_thread(check_configs, settings, {name: await _download_configs(settings, name)})
    await _download(partial(fetch_model, getattr(settings, name)))


async def _download_text(settings: Settings) -> Path:
    folder = await _download_configs(settings, "model", settings.revision)
    if settings.tokenizer:
        await _download(partial(fetch_tokenizer, settings.tokenizer))
    return folder


async def _download_configs(settings: Settings, name: str, revision: str | None = None) -> Path:
    """Of the model that the setting `name` gives. Under a Serve config, nothing has checked its kind yet."""
    source = getattr(settings, name)
    folder = await _download(partial(fetch_model, source, False, settings.trust_remote_code, revision))
    check_kind(name, source, folder)
    return folder


async def _download(fetch: Callable[[], Path]) -> Path:
    """In a thread, so that Serve can stop the actor meanwhile."""
    return await asyncio.to_thread(
        retry_download, fetch, _ATTEMPTS, partial(logger.warning, "Trying again: %s")
    )
