"""The models and adapters that requests can name, as a gateway knows them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from headrace.api.admission import Admission
from headrace.models.files import fetch_model
from headrace.models.overrides import with_overrides
from headrace.protocol.cluster import START_PATIENCE_S, ClusterState, ModelInfo
from headrace.protocol.errors import HeadraceError, UnavailableError
from headrace.protocol.registry import MAIN_MODEL, ModelRecord, Registry
from headrace.protocol.unknown import unknown_model
from headrace.settings import Settings
from headrace.streams.registry import StoredRegistry
from headrace.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_POLL_S = 1.0
_STARTING_POLL_S = 0.1


@dataclass(eq=False)
class Model:
    """What does not change while a model is in the cluster."""

    key: str
    added: int
    settings: Settings
    admission: Admission
    info: ModelInfo | None = None  # as the router last gave it


class Served(NamedTuple):
    """What a request's `model` names, at one moment."""

    name: str
    model: Model
    record: ModelRecord
    adapter: str = ""  # its key
    revision: int = 0

    @property
    def tokenizer(self) -> Tokenizer:
        return self.model.admission.text.tokenizer


class Models:
    """`state` asks the router for the cluster's, and `start_replica` for a replica of a model."""

    def __init__(
        self,
        settings: Settings,
        stored: StoredRegistry | None,
        state: Callable[[], Awaitable[ClusterState]],
        start_replica: Callable[[str], Awaitable[None]],
    ) -> None:
        self.main = _load(MAIN_MODEL, 0, settings)
        self._settings, self._stored, self._state, self._start_replica = (
            settings,
            stored,
            state,
            start_replica,
        )
        self._registry = Registry({MAIN_MODEL: ModelRecord()})
        self._names = {settings.model_name: (MAIN_MODEL, "")}  # each one's model and adapter
        self._loaded: dict[str, Model] = {MAIN_MODEL: self.main}
        self._loading: dict[tuple[str, int], asyncio.Task[Model]] = {}

    async def records(self) -> dict[str, ModelRecord]:
        """By key, with every change that an admin route has answered."""
        if self._stored and (self._settings.admin_key or not self._registry.revision):
            if not (registry := await self._stored.read()).models:
                raise UnavailableError("The models are still loading.")
            if registry is not self._registry:
                self._take(registry)
        return self._registry.models

    @property
    def last_records(self) -> dict[str, ModelRecord]:
        return self._registry.models

    def names(self) -> dict[str, tuple[str, str]]:
        """Each one's model and adapter, as of the last look. The main model comes first."""
        return self._names

    async def find(self, name: str | None) -> Served:
        records, name = await self.records(), name or self._settings.model_name
        if name not in self._names:
            raise unknown_model(name, list(self._names))
        (key, adapter), revision = self._names[name], self._registry.revision
        return Served(
            name,
            self._loaded.get(key) or await self._load(key, records[key]),
            records[key],
            adapter,
            revision,
        )

    def last_known(self, name: str) -> Model:
        """The model of a name that a finished request had. The main one stands in for one that has left."""
        return self._loaded.get(self._names.get(name, (MAIN_MODEL,))[0], self.main)

    def note(self, state: ClusterState) -> None:
        for key, model in self._loaded.items():
            model.info = state.of(key).info or model.info

    def forget_info(self, key: str) -> None:
        if key in self._loaded:
            self._loaded[key].info = None

    async def info(self, model: Model, starts: bool = True) -> ModelInfo:
        """A model that scales to zero may have had no replica to give it. With `starts`, one is awaited."""
        if model.info is None:
            self.note(await self._state())
        if model.info is None and starts and model.settings.scales_to_zero:
            with suppress(TimeoutError):
                async with asyncio.timeout(START_PATIENCE_S):
                    await self._await_info(model)
        if model.info is None:
            raise UnavailableError("The model is still loading.")
        return model.info

    async def follow(self) -> None:
        """Loads each added model's tokenizer before its first request needs it."""
        while self._stored:
            try:
                for key, record in (await self.records()).items():
                    if key not in self._loaded and record.state != "leaving":
                        await self._load(key, record)
            except HeadraceError as error:
                logger.debug("The gateway cannot follow the registry: %s", error.message)
            await asyncio.sleep(_POLL_S)

    async def _await_info(self, model: Model) -> None:
        while model.info is None and self._loaded.get(model.key) is model:
            await self._start_replica(model.key)
            await asyncio.sleep(_STARTING_POLL_S)
            self.note(await self._state())

    def _take(self, registry: Registry) -> None:
        self._registry = registry
        listed = {
            key: each for key, each in registry.models.items() if each.state not in ("starting", "leaving")
        }
        self._names = {key or self._settings.model_name: (key, "") for key in listed}
        self._names |= {name: (key, own) for key in listed for name, own in listed[key].adapters.items()}
        for key, model in list(self._loaded.items()):
            if not self._is_current(key, model.added):
                self._loaded.pop(key).admission.compiler.close()

    def _is_current(self, key: str, added: int) -> bool:
        return key in self._registry.models and self._registry.models[key].added == added

    async def _load(self, key: str, record: ModelRecord) -> Model:
        async def load() -> Model:
            try:
                model = await asyncio.to_thread(
                    _load, key, record.added, self._settings.of_entry(record.entry)
                )
            except HeadraceError as error:
                raise UnavailableError(
                    f"The gateway cannot load the model's tokenizer: {error.message}"
                ) from None
            finally:
                del self._loading[key, record.added]
            if self._is_current(key, record.added):
                self._loaded[key] = model
            return model

        if (key, record.added) not in self._loading:
            self._loading[key, record.added] = asyncio.create_task(load())
        return await asyncio.shield(self._loading[key, record.added])


def _load(key: str, added: int, settings: Settings) -> Model:
    folder = fetch_model(settings.model, weights=False, revision=settings.revision)
    return Model(key, added, settings, Admission(settings, with_overrides(folder, settings.hf_overrides)))
