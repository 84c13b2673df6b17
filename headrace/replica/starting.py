"""Puts a replica together: the engine on its model's present weights, and all that feeds it."""

import asyncio
import json
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from headrace.engine.config import EngineConfig
from headrace.engine.engine import Engine
from headrace.models.images.kinds import read_processor_config
from headrace.protocol.errors import StartupError, UnavailableError
from headrace.protocol.registry import FIRST_WEIGHTS, ModelRecord
from headrace.replica.adapters import ResidentAdapters
from headrace.replica.follower import Follower
from headrace.replica.handover import Handover
from headrace.replica.intake import Intake
from headrace.replica.peers import Carrier, Peers
from headrace.replica.prefill import Prefills
from headrace.replica.preparation import Preparation, load_image_encoder
from headrace.replica.reporter import Contact
from headrace.replica.weights import ModelFiles, WeightVersions
from headrace.replica.worker import Worker
from headrace.streams.registry import StoredRegistry
from headrace.streams.store import Store
from headrace.text.loading import ModelText

logger = logging.getLogger(__name__)

_UNKNOWN_WEIGHTS = "unknown"  # a key that no stream has


@dataclass(frozen=True, slots=True)
class Replica:
    worker: Worker
    intake: Intake
    follower: Follower | None
    handover: Handover

    def check_health(self) -> None:
        self.intake.check_health()
        if self.follower:
            self.follower.check_health()


async def start_replica(
    files: ModelFiles,
    text: ModelText,
    make_engine: Callable[[Path, EngineConfig], Engine],
    store: Store,
    registry: StoredRegistry | None,
    cluster_id: str,
    replica_id: str,
    node: str,
    carrier: Carrier,
    contact: Contact,
) -> Replica:
    record = await _await_record(registry, files.model) if registry else ModelRecord()
    load_encoder = partial(load_image_encoder, text=text, config=files.config)
    async with AsyncExitStack() as stack:
        folder, config = await _first_to_load(files, record, stack)
        if text.images:
            config = replace(
                config, image_processor=json.dumps(read_processor_config(files.first_folder), sort_keys=True)
            )
        encoder, engine = load_encoder(folder), make_engine(folder, config)
    preparation = Preparation(engine, text.tokenizer, text.end_token_ids, encoder)
    worker = Worker(
        engine, text.tokenizer, preparation, store, cluster_id, replica_id, node, files.model, contact
    )
    if registry:
        weights = WeightVersions(worker, engine, files, preparation.encoders, load_encoder)
        slots = engine.runner.adapters
        adapters = ResidentAdapters(worker, slots, files.fetch) if slots else None
        worker.follower = Follower(worker, files.model, registry, weights, adapters)
        with suppress(UnavailableError):
            await worker.follower.follow()
    peers = Peers(engine, carrier)
    worker.prefills = Prefills(worker, engine, peers, store)
    handover = Handover(worker, engine, peers, worker.prefills)
    return Replica(worker, Intake(worker, store, replica_id), worker.follower, handover)


async def _await_record(registry: StoredRegistry, model: str) -> ModelRecord:
    """While the model sleeps, its device is someone else's."""
    while True:
        with suppress(UnavailableError):
            record = (await registry.read()).models.get(model, ModelRecord())
            if record.state != "asleep":
                return record
        await asyncio.sleep(0.5)


async def _first_to_load(
    files: ModelFiles, record: ModelRecord, stack: AsyncExitStack
) -> tuple[Path, EngineConfig]:
    if record.weights == FIRST_WEIGHTS:
        return files.first_folder, replace(
            files.config, fingerprint=files.fingerprint() if files.model else ""
        )
    config = replace(files.config, fingerprint=record.fingerprint, weights_key=record.weights)
    try:
        return await stack.enter_async_context(files.open(record.weights, record, record.fingerprint)), config
    except StartupError as error:  # it starts all the same, since an update needs a replica
        logger.error("This replica takes no streams until the weights are updated again: %s", error.message)
        return files.first_folder, replace(config, weights_key=_UNKNOWN_WEIGHTS)
