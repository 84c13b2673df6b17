"""A replica as a Serve deployment."""

import asyncio
import gc
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from headrace.actors.depot import Pieces, write_pieces
from headrace.actors.downloads import download_for_replica
from headrace.actors.mailbox import Mailbox
from headrace.actors.ranks import Team
from headrace.models.files import fetch_model
from headrace.protocol.cluster import START_PATIENCE_S
from headrace.protocol.errors import StartupError, UnavailableError
from headrace.protocol.registry import MAIN_MODEL, Files, pool_id
from headrace.protocol.tracing import start_tracing
from headrace.settings import Settings
from headrace.streams.registry import StoredRegistry
from headrace.streams.store import Store

if TYPE_CHECKING:
    from headrace.engine.config import EngineConfig


class ReplicaActor:
    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        cluster_id: str,
        model: str = MAIN_MODEL,
        is_prefiller: bool = False,
        prefillers: DeploymentHandle | None = None,
    ) -> None:
        """`settings` are the model's own, and `model` is its key. `prefillers` only has Serve deploy them."""
        team = self._team = Team() if settings.tensor_parallel > 1 else None
        if team:
            await team.share_gpus()  # first, since checking a config imports torch
        await download_for_replica(settings)
        gc.disable()  # collections would only slow the imports, and so a restart
        # Imported here, so that the processes that only deploy this class do not load torch.
        from headrace.engine.engine import Engine
        from headrace.replica.reporter import Contact
        from headrace.replica.starting import start_replica
        from headrace.replica.weights import ModelFiles
        from headrace.text.loading import load_text

        start_tracing(settings.otlp_traces_endpoint, "replica")
        self._id, self._pool = serve.get_replica_context().replica_id.unique_id, pool_id(cluster_id, model)
        store = self._store = Store(settings.keyspace())
        folder = fetch_model(settings.model, code=settings.trust_remote_code, revision=settings.revision)
        files = ModelFiles(
            model, folder, settings.hf_overrides, _engine_config(settings), partial(_fetch, model)
        )
        text = load_text(
            files.first_folder,
            settings.model_name,
            settings.tokenizer,
            settings.chat_template,
            settings.tool_call_parser,
            settings.reasoning_parser,
        )
        mailbox = Mailbox(is_open=settings.kv_transfer)
        self._replica = await start_replica(
            files,
            text,
            lambda folder, config: Engine(folder, config, team.start(folder, config) if team else None),
            store,
            StoredRegistry(store.redis, cluster_id) if model or settings.has_manager else None,
            cluster_id,
            self._id,
            ray.get_runtime_context().get_node_id(),
            mailbox,
            Contact(mailbox.address, settings.prefill_min_tokens if is_prefiller else 0),
        )
        if team:
            team.watch(self._replica.worker.crash)
        gc.freeze()  # or a full collection walks torch's and Ray's objects while streams wait
        gc.enable()

    async def watch(self, *, target: str) -> bool:
        if target != self._id:
            return False
        await self._replica.intake.watch()
        return True

    async def ping(self) -> None:
        """Its caller waits for a replica to be up."""

    async def follow(self) -> str | None:
        """Returns why it cannot, if so."""
        assert self._replica.follower
        return await self._replica.follower.follow()

    async def check_adapter(self, files: Files, pieces: Pieces | None) -> str | None:
        """Returns why it does not fit, if so."""
        assert self._replica.follower and self._replica.follower.adapters
        try:
            await self._replica.follower.adapters.check(
                files, lambda _, folder: write_pieces(files, pieces, folder)
            )
        except StartupError as error:
            return error.message
        return None

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Serve's autoscaler hears only from the replicas, so they pass the router's figure on."""
        with suppress(UnavailableError):
            if (demand := await self._store.demand(self._pool)) is not None:
                follower = self._replica.follower  # one stays in sleep, to read the weights of an update
                return {"demand": max(demand, bool(follower and follower.is_asleep))}
        return {}

    async def check_health(self) -> None:
        self._replica.check_health()

    async def __del__(self) -> None:
        """Serve awaits this in a drain, once the router has hung up."""
        if hasattr(self, "_replica") and not self._replica.worker.crashed.done():
            await self._replica.handover.leave()


def _engine_config(settings: Settings) -> "EngineConfig":
    import torch

    from headrace.engine.config import EngineConfig, gpu_defaults

    device = "cuda" if ray.get_gpu_ids() and torch.cuda.is_available() else "cpu"
    if ray.get_gpu_ids() and device == "cpu":
        raise StartupError(
            f"Ray gave this replica a GPU, and torch {torch.__version__} cannot use it. "
            "Check that torch is a CUDA build and that the driver is new enough, or pass --backend cpu."
        )
    stated = settings.model_dump(include=set(EngineConfig.__slots__), exclude_none=True)
    if device == "cuda":
        memory_bytes = torch.cuda.get_device_properties(0).total_memory * settings.num_gpus
        stated = gpu_defaults(memory_bytes) | stated
    return EngineConfig(**{"device": device, **stated})


async def _fetch(model: str, files: Files, folder: Path) -> None:
    """From the manager, which is in the main application."""
    own = serve.get_replica_context().app_name
    try:
        async with asyncio.timeout(START_PATIENCE_S):
            manager = await asyncio.to_thread(_manager_of, own.rpartition("+")[0] if model else own)
            pieces = await manager.pieces.remote(files.key)
    except (RayError, RayServeException, TimeoutError, KeyError):
        pieces = None
    await write_pieces(files, pieces, folder)


@cache
def _manager_of(application: str) -> DeploymentHandle:
    return serve.get_deployment_handle("manager", application)
