"""Keeps a replica as the registry has its model, and gets each stream its weights and its adapter."""

import asyncio
import contextvars
import logging
import math
import time
from contextlib import suppress

from headrace.engine.sequence import Sequence
from headrace.protocol.errors import StartupError, StreamError, UnavailableError
from headrace.protocol.registry import ModelRecord
from headrace.protocol.spec import StreamSpec
from headrace.replica.adapters import ResidentAdapters
from headrace.replica.weights import WeightVersions
from headrace.replica.worker import Worker
from headrace.streams.registry import StoredRegistry

logger = logging.getLogger(__name__)

_POLL_S = 1.0  # the manager also calls, so this is for what a replica has missed
_RETRY_S = 0.2
_FAULT_S = 10  # after which it tries again to get the present weights
_PATIENCE_S = 30  # for a registry that knows a stream's weights and adapter


class Follower:
    def __init__(
        self,
        worker: Worker,
        model: str,
        registry: StoredRegistry,
        weights: WeightVersions,
        adapters: ResidentAdapters | None,
    ) -> None:
        self.adapters = adapters
        self._worker, self._model, self._registry, self._weights = worker, model, registry, weights
        self.is_asleep = False
        self._following = asyncio.Lock()
        self._revision, self._retry_at = 0, math.inf
        self._fault: str | None = None  # in following that revision
        self._task = asyncio.create_task(self._poll(), context=contextvars.Context())

    def check_health(self) -> None:
        if self._task.done():
            self._task.result()

    def close(self) -> None:
        self._task.cancel()

    def hold(self, spec: StreamSpec, over: asyncio.Future[bool]) -> bool:
        """Whether the stream can run at once. Otherwise, `prepare` it."""
        self._weights.hold(spec.weights, over)
        return self._weights.has(spec.weights) and not (spec.adapter or self.is_asleep)

    async def prepare(self, spec: StreamSpec, sequence: Sequence, over: asyncio.Future[bool]) -> None:
        if self.is_asleep:
            raise StreamError("The model fell asleep before it began.", code="model_asleep")
        record = await self._record_for(spec)
        try:
            await self._weights.read(spec.weights, record)
            if spec.adapter:
                if not self.adapters or spec.adapter not in record.files:
                    raise StartupError("Its adapter is not loaded here.")
                sequence.adapter = await self.adapters.hold(record.files[spec.adapter], over)
        except StartupError as error:
            raise StreamError(error.message, code="model_changed") from None

    async def follow(self) -> str | None:
        """Returns why it cannot, if so."""
        async with self._following:
            registry = await self._registry.read()
            if record := registry.models.get(self._model):
                if registry.revision != self._revision or time.monotonic() >= self._retry_at:
                    self._revision, self._fault = registry.revision, await self._change_to(record)
                    is_retried = self._fault and record.proposed is None
                    self._retry_at = time.monotonic() + _FAULT_S if is_retried else math.inf
                await self._tidy(record)
            return self._fault

    async def _poll(self) -> None:
        while True:
            with suppress(UnavailableError):
                await self.follow()
            await asyncio.sleep(_POLL_S)

    async def _change_to(self, record: ModelRecord) -> str | None:
        fault = None
        try:
            if record.state == "asleep" and not self.is_asleep:
                await self._sleep(record.sleep_level)
            elif record.state != "asleep" and self.is_asleep:
                await self._weights.wake()
                self.is_asleep = False
            await self._tidy(record)  # first, for the memory
            if record.proposed is not None:
                await self._weights.read(record.proposed, record)
            elif not self.is_asleep:
                await self._weights.read(record.weights, record)
        except StartupError as error:
            logger.warning("This replica cannot follow the registry: %s", fault := error.message)
        return fault

    async def _sleep(self, level: int) -> None:
        self.is_asleep = True
        while not self._weights.is_idle:
            await asyncio.sleep(_RETRY_S / 10)
        if self.adapters:
            await self.adapters.clear()
        await self._weights.sleep(level)

    async def _tidy(self, record: ModelRecord) -> None:
        """The last retired version stays while the cluster has streams on it, which may fail over to here."""
        spare = record.retired[-1:] if record.proposed is None and not self.is_asleep else []
        await self._weights.keep_only([record.weights, record.proposed, *spare])
        if self.is_asleep:
            return self._worker.describe(state="asleep", weight_version=record.weight_version)
        await self._weights.prefer(record.weights)
        if self._weights.has(record.weights):
            return self._worker.describe(state="serving", weight_version=record.weight_version)
        self._worker.describe(
            state="without_weights" if self._fault else "reading_weights", weight_version=""
        )

    async def _record_for(self, spec: StreamSpec) -> ModelRecord:
        """A gateway may have seen a later revision than this replica has, or than Redis has kept."""
        record = self._registry.latest.models.get(self._model, ModelRecord())
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_S):
                while not all(key in record.files for key in (spec.weights, spec.adapter) if key):
                    with suppress(UnavailableError):
                        record = (await self._registry.read()).models.get(self._model, record)
                        if self._registry.latest.revision >= spec.revision:
                            break
                    await asyncio.sleep(_RETRY_S)
        return record
