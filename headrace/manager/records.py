"""The manager's hold on the registry: every change is stored before anyone acts on it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from copy import deepcopy

from headrace.protocol.errors import InvalidRequestError, NotFoundError, UnavailableError
from headrace.protocol.registry import MAIN_MODEL, ModelRecord, Registry
from headrace.protocol.unknown import unknown_model
from headrace.settings import Settings
from headrace.streams.registry import StoredRegistry


def undo(record: ModelRecord) -> None:
    """What an update or a call to sleep has left half done."""
    if record.proposed is not None:
        del record.files[record.proposed]
    record.proposed = None
    if record.state == "falling_asleep":
        record.state = "serving"


class Records:
    def __init__(self, settings: Settings, stored: StoredRegistry) -> None:
        self.stored, self._settings, self._changing = stored, settings, asyncio.Lock()

    @property
    def models(self) -> dict[str, ModelRecord]:
        """Not to be changed."""
        return self.stored.latest.models

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[Registry]:
        """A copy, which is stored unless the block raises."""
        async with self._changing:
            registry = deepcopy(await self.stored.read())
            # From the clock, so that it is also above any revision that Redis has lost.
            registry.revision = max(registry.revision + 1, time.time_ns() // 1000)
            yield registry
            if not await self.stored.write(registry):
                raise UnavailableError("Another manager has changed the registry. Try again.")

    async def change(self, model: str, change: Callable[[ModelRecord], None]) -> None:
        async with self.changing() as registry:
            if model not in registry.models:
                raise NotFoundError("The model has been removed.", "model", "model_not_found")
            change(registry.models[model])

    def name_of(self, model: str) -> str:
        return model or self._settings.model_name

    def key_of(self, name: str | None) -> str:
        """Of a model that is there to be changed. Without a name, it is the main one."""
        present = [key for key, record in self.models.items() if record.state not in ("starting", "leaving")]
        if not name or name == self._settings.model_name:
            return MAIN_MODEL
        if name not in present:
            raise unknown_model(name, list(map(self.name_of, present)))
        return name

    def settings_of(self, model: str) -> Settings:
        return self._settings.of_entry(self.models[model].entry) if model else self._settings

    def check_name(self, registry: Registry, name: str, param: str) -> None:
        """Models and adapters share their names, since a request picks either by `model`."""
        adapters = (each for record in registry.models.values() for each in record.adapters)
        encoders = self._settings.embedding_model_name, self._settings.rerank_model_name
        if name in (*map(self.name_of, registry.models), *adapters, *encoders):
            advice = " An adapter of the same model is replaced with `load_inplace`." * (param == "lora_name")
            raise InvalidRequestError(f"The cluster already serves {name!r}.{advice}", param, "name_taken")
