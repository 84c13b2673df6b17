"""Carries out the admin routes. Each change is a record in the registry, which the others then follow.

A change to a model's weights, sleep or presence holds that model's lock. `upkeep.py` undoes what such a
change leaves half done, whether it failed or its manager died.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.manager.interface import Depot, Replicas
from headrace.manager.records import Records, undo
from headrace.manager.sources import adapter_files, resolved, weights_files
from headrace.protocol.cluster import START_PATIENCE_S, ClusterState
from headrace.protocol.errors import InvalidRequestError, NotFoundError, StartupError, UnavailableError
from headrace.protocol.registry import MAIN_MODEL, Files, ModelRecord, ModelState
from headrace.settings import Settings

Json = dict[str, Any]

_POLL_S = 0.05
_ADMISSION_S = 0.5  # in which a request that was admitted before a change reaches the router
_REPORT_PATIENCE_S = 10


class Manager:
    """`call_router(method, *arguments)` calls the router actor. Relative paths are from `directory`."""

    def __init__(
        self,
        settings: Settings,
        records: Records,
        replicas: Replicas,
        depot: Depot,
        call_router: Callable[..., Awaitable[Any]],
        directory: Path,
    ) -> None:
        self._settings, self._records, self._replicas, self._depot = settings, records, replicas, depot
        self._call_router, self._directory = call_router, directory
        self.locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by model
        self.files_underway: list[Files] = []  # that are not in the registry yet
        self._waking: Counter[str] = Counter()  # the calls that wait to, by model

    async def begin(self) -> None:
        """Serves what the settings name, unless this cluster's last manager did. Raises StartupError."""
        if (await self._records.stored.read()).models:
            return
        entries = {self._settings.of_entry(entry).model_name: entry for entry in self._settings.models}
        await self._replicas.stop_all_but(entries)
        models = {MAIN_MODEL: ModelRecord()} | {name: ModelRecord(entry) for name, entry in entries.items()}
        await asyncio.gather(
            *(self._start(name, record, is_configured=True) for name, record in models.items())
        )
        async with self._records.changing() as registry:
            registry.models = models

    async def load_adapter(self, name: str, source: str, base: str | None, replaces: bool) -> Json:
        model = self._records.key_of(base)
        if not self._records.settings_of(model).enable_lora:
            raise InvalidRequestError(f"{self._records.name_of(model)!r} was started without --enable-lora.")
        with _blaming("lora_path"):
            async with self._checked_adapter(model, source) as files, self._records.changing() as registry:
                if (record := registry.models.get(model)) is None:
                    raise NotFoundError("The model has been removed.", "model", "model_not_found")
                if not (name in record.adapters and (replaces or record.adapters[name] == files.key)):
                    self._records.check_name(registry, name, "lora_name")
                record.adapters[name], record.files[files.key] = files.key, files
        return {"lora_name": name, "model": self._records.name_of(model), "digest": files.key}

    async def unload_adapter(self, name: str) -> Json:
        """Its open streams finish with it."""
        async with self._records.changing() as registry:
            if not any(record.adapters.pop(name, None) for record in registry.models.values()):
                raise NotFoundError(f"No adapter is loaded as {name!r}.", "lora_name", "model_not_found")
        return {"lora_name": name}

    async def update_from_disk(self, name: str | None, source: str, version: str | None) -> Json:
        model = self._records.key_of(name)
        with _blaming("model_path"):
            files = await asyncio.to_thread(lambda: weights_files(resolved(source, self._directory)))
            return await self._update(model, files, version)

    async def update_from_upload(
        self, name: str | None, upload: str, sizes: list[int], version: str | None
    ) -> Json:
        with _blaming("upload"):
            return await self._update(
                self._records.key_of(name), self._depot.close_upload(upload, sizes), version
            )

    async def sleep(self, name: str | None, level: int, aborts: bool) -> None:
        """Returns once its open streams have ended and its replicas have freed their devices."""
        model = self._records.key_of(name)
        if aborts and self._records.models[model].state == "falling_asleep":  # another call waits for them
            await self._await_streams(model, aborts)
        async with self._locked(model) as record:
            if record.state == "asleep":
                return
            await self._set_state(model, "falling_asleep")
            await self._await_streams(model, aborts)
            await self._set_state(model, "asleep", level)
            await self._tell_replicas(model)

    async def wake(self, name: str | None) -> None:
        """A call to sleep that still waits for streams gives up."""
        self._waking[model := self._records.key_of(name)] += 1
        try:
            async with self._locked(model) as record:
                if record.state == "asleep":
                    await self._wake(model, record.sleep_level)
        finally:
            self._waking[model] -= 1

    async def add_model(self, entry: Json) -> Json:
        with _blaming("model"):
            entry = await self._replicas.locate(entry)
            name, record = self._settings.of_entry(entry).model_name, ModelRecord(entry, "starting")
            self._records.check_name(self._records.stored.latest, name, "served_model_name")
            async with self.locks[name]:
                async with self._records.changing() as registry:
                    self._records.check_name(registry, name, "served_model_name")
                    registry.models[name] = record = replace(record, added=registry.revision)
                try:
                    await self._start(
                        name, record := replace(record, adapters={}, files={}), is_configured=False
                    )
                    async with self._records.changing() as registry:
                        for adapter in record.adapters:
                            self._records.check_name(registry, adapter, "lora_modules")
                        registry.models[name] = replace(record, state="serving")
                except Exception:
                    await self.finish_removal(name)
                    raise
        return {"id": name, "object": "model"}

    async def remove_model(self, name: str, aborts: bool) -> Json:
        """Returns once its open streams have ended and its replicas are gone."""
        removed = {"id": name, "object": "model", "deleted": True}
        if aborts and name in self._records.models and self._records.models[name].state == "leaving":
            await self._await_streams(name, aborts)
            async with self.locks[name]:  # which the call that waited for them holds
                return removed
        if (model := self._records.key_of(name)) == MAIN_MODEL:
            raise InvalidRequestError(
                f"{name!r} is the cluster's main model, which cannot be removed.", "model"
            )
        async with self._locked(model):
            await self._set_state(model, "leaving")
            await self.finish_removal(model, aborts)
        return removed

    async def finish_removal(self, model: str, aborts: bool = False) -> None:
        await self._await_streams(model, aborts)
        await self._replicas.stop(model)
        await self._call_router("forget", model)
        async with self._records.changing() as registry:
            registry.models.pop(model, None)

    async def _start(self, model: str, record: ModelRecord, is_configured: bool) -> None:
        """Its replicas, unless it is the main model, and then its adapters, which go into `record`."""
        settings = self._settings.of_entry(record.entry) if model else self._settings
        if model:
            await self._replicas.start(model, settings, is_configured)
            if not settings.scales_to_zero:
                await self._await_router(lambda state: state.of(model).places > 0)
        for name, source in settings.lora_modules.items():
            try:
                async with self._checked_adapter(model, source) as files:
                    record.adapters[name], record.files[files.key] = files.key, files
            except StartupError as error:
                raise StartupError(f"--lora-modules {name}: {error.message}") from None

    @asynccontextmanager
    async def _checked_adapter(self, model: str, source: str) -> AsyncIterator[Files]:
        files = await asyncio.to_thread(lambda: adapter_files(resolved(source, self._directory)))
        with self._underway(files):
            await self._depot.await_copy(files)
            await self._await_replica(model)
            await self._replicas.check_adapter(model, files)
            yield files

    async def _wake(self, model: str, sleep_level: int) -> None:
        await self._set_state(model, "serving")
        if faults := await self._tell_replicas(model):
            await self._set_state(model, "asleep", sleep_level)
            await self._tell_replicas(model)
            raise UnavailableError(f"It sleeps on: {faults[0]}", code="wake_failed")
        await self._await_router(lambda state: all(each.model != model for each in state.resting))
        if not self._records.settings_of(model).scales_to_zero:  # its replicas may have died in their sleep
            await self._await_replica(model)
            await self._await_router(lambda state: state.of(model).places > 0)

    async def _update(self, model: str, files: Files, version: str | None) -> Json:
        """Every replica reads the weights beside those that it serves. Only then do new streams get them."""

        def propose(record: ModelRecord) -> None:
            record.proposed, record.files[files.key] = files.key, files

        def commit(record: ModelRecord) -> None:
            record.retired.append(record.weights)
            record.weights, record.proposed, record.num_updates = files.key, None, record.num_updates + 1
            record.weight_version = version or str(record.num_updates)
            record.fingerprint = record.fingerprint or fingerprint

        with self._underway(files):
            async with self._locked(model):
                await self._await_replica(model)
                state = await self._await_router(lambda state: state.of(model).info is not None)
                if (info := state.of(model).info) is None:
                    raise UnavailableError("The model is still loading.")
                fingerprint = info.fingerprint
                await self._records.change(model, propose)
                if not (answers := await self._replicas.follow(model)):
                    raise UnavailableError("No replica has read the weights. Try again.")
                if fault := next(filter(None, answers), None):
                    raise StartupError(f"The weights were refused, and the old ones go on serving. {fault}")
                await self._depot.await_copy(files)
                await self._records.change(model, commit)
                if await self._replicas.follow(model) and self._records.models[model].state == "serving":
                    await self._await_router(lambda state: state.of(model).places > 0)
        return {
            "model": self._records.name_of(model),
            "weight_version": self._records.models[model].weight_version,
        }

    @asynccontextmanager
    async def _locked(self, model: str) -> AsyncIterator[ModelRecord]:
        async with self.locks[model]:
            record = self._records.models[self._records.key_of(model)]  # it may have left meanwhile
            if record.proposed is not None or record.state == "falling_asleep":
                await self._records.change(model, undo)
            yield self._records.models[model]

    @contextmanager
    def _underway(self, files: Files) -> Iterator[None]:
        self.files_underway.append(files)
        self._depot.copy(files)
        try:
            yield
        finally:
            self.files_underway.remove(files)

    async def _set_state(self, model: str, state: ModelState, sleep_level: int = 1) -> None:
        def change(record: ModelRecord) -> None:
            record.state, record.sleep_level = state, sleep_level

        await self._records.change(model, change)

    async def _tell_replicas(self, model: str) -> list[str]:
        """Returns their faults."""
        return list(filter(None, await self._replicas.follow(model)))

    async def _await_replica(self, model: str) -> None:
        """None starts while its model sleeps."""
        is_asleep = model in self._records.models and self._records.models[model].state == "asleep"
        try:
            async with asyncio.timeout(_REPORT_PATIENCE_S if is_asleep else self._patience_s):
                await self._replicas.await_one(model)
        except TimeoutError:
            advice = "Wake it first." if is_asleep else "Try again."
            raise UnavailableError(f"The model has no replica. {advice}") from None

    @property
    def _patience_s(self) -> float | None:
        """At the cluster's start, a replica may download for as long as it takes."""
        return START_PATIENCE_S if self._records.models else None

    async def _await_streams(self, model: str, aborts: bool) -> None:
        """Of a model that admits no more requests. One that it has admitted may still open streams."""
        admitted, quiet_since = None, 0.0
        while True:
            if aborts:
                await self._call_router("abort", model)
            load, now = (await self._call_router("state")).of(model), time.monotonic()
            if load.admitted != admitted:
                admitted, quiet_since = load.admitted, now
            if load.open:
                quiet_since = now
                if self._waking[model] and self._records.models[model].state == "falling_asleep":
                    raise InvalidRequestError("It was woken before its streams had ended.", code="woken")
            elif now - quiet_since >= _ADMISSION_S:
                return
            await asyncio.sleep(_POLL_S)

    async def _await_router(self, knows: Callable[[ClusterState], bool]) -> ClusterState:
        """Until the replicas' reports have reached it. If they do not, the change holds all the same."""
        for _ in range(int(_REPORT_PATIENCE_S / _POLL_S)):
            if knows(state := await self._call_router("state")):
                break
            await asyncio.sleep(_POLL_S)
        assert isinstance(state, ClusterState)
        return state


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    """What would stop a cluster's start is the caller's mistake here."""
    try:
        yield
    except StartupError as error:
        raise InvalidRequestError(error.message, param) from None
