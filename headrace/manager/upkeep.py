"""What the manager does unasked: renews the registry, undoes unfinished changes and forgets old files."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from headrace.manager.interface import Depot
from headrace.manager.manager import Manager
from headrace.manager.records import Records, undo
from headrace.protocol.cluster import ClusterState
from headrace.protocol.errors import HeadraceError, UnavailableError
from headrace.protocol.registry import ModelRecord

logger = logging.getLogger("ray.serve.headrace.manager")  # so that it reaches Serve's log of the actor

_BEAT_S = 1.0
UNUSED_S = 10.0  # after which no stream can turn up with old weights: a new router has adopted all by then


class Upkeep:
    def __init__(
        self, manager: Manager, records: Records, depot: Depot, call_router: Callable[..., Awaitable[Any]]
    ) -> None:
        self._manager, self._records, self._depot, self._call_router = manager, records, depot, call_router
        self._last_used: dict[tuple[str, str], float] = {}  # by model, and the key of weights or an adapter
        self._router: object = None
        self._removals: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_S)
            with suppress(HeadraceError):
                await self._records.stored.renew()
                await self.undo_unfinished()
                await self._forget_unused()
            self._keep_copies()

    async def undo_unfinished(self) -> None:
        for model in list(self._records.models):
            record, lock = self._records.models.get(model), self._manager.locks[model]
            if record is None or lock.locked():
                continue
            if record.state in ("starting", "leaving"):
                await lock.acquire()
                self._removals.add(removal := asyncio.create_task(self._remove(model, lock)))
                removal.add_done_callback(self._removals.discard)
            elif record.proposed is not None or record.state == "falling_asleep":
                async with lock:
                    await self._records.change(model, undo)

    async def _remove(self, model: str, lock: asyncio.Lock) -> None:
        try:
            await self._manager.finish_removal(model)
        except Exception as error:  # Ray raises many kinds, and the next beat tries again
            logger.warning("Model %r is not removed yet: %r", model, error)
        finally:
            lock.release()

    async def _forget_unused(self) -> None:
        """The weights and adapters that only open streams could still have."""
        old = [(model, key) for model, record in self._records.models.items() for key in _old_keys(record)]
        now = time.monotonic()
        self._last_used = {each: self._last_used.get(each, now) for each in old}
        if not old:
            return
        try:
            state: ClusterState = await self._call_router("state")
        except UnavailableError:
            self._router = None
            return
        is_new, self._router = self._router != (router := (state.router["node"], state.router["pid"])), router
        for model, key in old:
            if is_new or key in state.of(model).keys_in_use:
                self._last_used[model, key] = now
            elif now - self._last_used[model, key] >= UNUSED_S:
                await self._records.change(model, partial(_forget, key))

    def _keep_copies(self) -> None:
        """A new manager has none, and makes them again of what is still on disk."""
        listed = [files for record in self._records.models.values() for files in record.files.values()]
        self._depot.keep_only({files.key for files in (*listed, *self._manager.files_underway)})
        for files in listed:
            self._depot.copy(files)


def _old_keys(record: ModelRecord) -> set[str]:
    return {*record.files, *record.retired} - {record.weights, record.proposed, *record.adapters.values()}


def _forget(key: str, record: ModelRecord) -> None:
    if key in _old_keys(record):  # or it has been loaded again
        record.files.pop(key, None)
        record.retired = [each for each in record.retired if each != key]
