"""A replica as a Serve deployment."""

import gc
import logging
from contextlib import suppress

import ray
from ray import serve

from headrace.actors.downloads import download_for_replica
from headrace.actors.ranks import Team
from headrace.models.files import fetch_model
from headrace.models.overrides import with_overrides
from headrace.protocol.errors import UnavailableError
from headrace.settings import Settings
from headrace.streams.store import Store

logger = logging.getLogger(__name__)


class ReplicaActor:
    async def __init__(self, settings: Settings, cluster_id: str) -> None:  # type: ignore[misc]
        team = self._team = Team() if settings.tensor_parallel > 1 else None
        if team:
            await team.share_gpus()  # first, since checking a config imports torch
        await download_for_replica(settings)
        gc.disable()  # collections would only slow the imports, and so a restart
        # Imported here, so that the processes that only deploy this class do not load torch.
        import torch

        from headrace.engine.config import EngineConfig, gpu_defaults
        from headrace.engine.engine import Engine
        from headrace.replica.intake import Intake
        from headrace.replica.preparation import Preparation, load_image_encoder
        from headrace.replica.worker import Worker
        from headrace.text.loading import load_text

        folder = fetch_model(settings.model, code=settings.trust_remote_code, revision=settings.revision)
        folder = with_overrides(folder, settings.hf_overrides)
        device = "cuda" if ray.get_gpu_ids() and torch.cuda.is_available() else "cpu"
        if ray.get_gpu_ids() and device == "cpu":
            logger.warning("torch cannot use this replica's GPU, so it runs on the CPU. Pass --backend cpu.")
        stated = settings.model_dump(include=set(EngineConfig.__slots__), exclude_none=True)
        if device == "cuda":
            memory_bytes = torch.cuda.get_device_properties(0).total_memory * settings.num_gpus
            stated = gpu_defaults(memory_bytes) | stated
        config = EngineConfig(**{"device": device, **stated})
        self._id = serve.get_replica_context().replica_id.unique_id
        node = ray.get_runtime_context().get_node_id()
        store = self._store = Store(settings.keyspace())
        self._cluster_id = cluster_id
        text = load_text(
            folder,
            settings.model_name,
            settings.tokenizer,
            settings.chat_template,
            settings.tool_call_parser,
            settings.reasoning_parser,
        )
        encoder = load_image_encoder(folder, text, config)
        engine = Engine(folder, config, team.start(folder, config) if team else None)
        preparation = Preparation(engine, text.tokenizer, text.end_token_ids, encoder)
        self._worker = Worker(engine, text.tokenizer, preparation, store, cluster_id, self._id, node)
        self._intake = Intake(self._worker, store, self._id)
        if team:
            team.watch(self._worker.crash)
        gc.freeze()  # or a full collection walks torch's and Ray's objects while streams wait
        gc.enable()

    async def watch(self, *, target: str) -> bool:
        if target != self._id:
            return False
        await self._intake.watch()
        return True

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Serve's autoscaler hears only from the replicas, so they pass the router's figure on."""
        with suppress(UnavailableError):
            if (demand := await self._store.demand(self._cluster_id)) is not None:
                return {"demand": demand}
        return {}

    async def check_health(self) -> None:
        self._intake.check_health()
