"""Keeps a bounded set of adapters on the device. A stream waits here until its own is among them."""

import asyncio
import secrets
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from headrace.engine.adapters import Adapters
from headrace.protocol.errors import StartupError
from headrace.protocol.registry import Files
from headrace.replica.files import Fetch, opened
from headrace.replica.worker import Worker


@dataclass(slots=True, eq=False)
class _Resident:
    loading: asyncio.Task[int] = None  # type: ignore[assignment]  # gives its number on the device
    number: int = 0  # once it has one
    num_users: int = 0
    is_leaving: bool = False  # another waits for its number, so it takes no more streams


class ResidentAdapters:
    def __init__(self, worker: Worker, adapters: Adapters, fetch: Fetch) -> None:
        self._worker, self._adapters, self._fetch = worker, adapters, fetch
        self._residents: OrderedDict[str, _Resident] = OrderedDict()  # by key, least recently used first
        self._loading = asyncio.Lock()  # in the order of their first streams
        self._changed = asyncio.Event()

    async def hold(self, files: Files, over: asyncio.Future[bool]) -> int:
        """Its number, which stays the adapter's until the stream is `over`. Raises StartupError."""
        while (resident := self._residents.get(files.key)) and resident.is_leaving:
            await self._changed.wait()
        if resident is None:
            resident = self._residents[files.key] = _Resident()
            resident.loading = asyncio.create_task(self._load(files, resident))
        self._residents.move_to_end(files.key)
        resident.num_users += 1
        over.add_done_callback(lambda _: self._release(resident))
        return await asyncio.shield(resident.loading)

    async def check(self, files: Files, fetch: Fetch) -> None:
        """Raises StartupError unless it fits this model."""
        async with self._read(files, fetch):
            pass

    async def clear(self) -> None:
        """Once no stream has any."""
        async with self._loading:
            self._residents.clear()
            self._announce()

    def _release(self, resident: _Resident) -> None:
        resident.num_users -= 1
        if not resident.num_users:
            self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
        self._worker.describe(adapters=sorted(key for key, each in self._residents.items() if each.number))

    async def _load(self, files: Files, resident: _Resident) -> int:
        try:
            async with self._loading, self._read(files, self._fetch) as key:
                resident.number = await self._free_number(files.key)
                while not await self._worker.call(self._adapters.write, key, resident.number):
                    pass
        except BaseException:
            if self._residents.get(files.key) is resident:
                del self._residents[files.key]
            raise
        finally:
            self._announce()
        return resident.number

    @asynccontextmanager
    async def _read(self, files: Files, fetch: Fetch) -> AsyncIterator[str]:
        """Gives the key under which the engine has it ready to write."""
        key = secrets.token_hex(8)
        try:
            async with opened(files, fetch) as folder:
                await self._worker.read(self._adapters, key, folder)
            yield key
        finally:
            await self._worker.call(self._adapters.discard, key)

    async def _free_number(self, wanted: str) -> int:
        """An unused one, or else that of the least recently used adapter that no stream has."""
        while True:
            placed = {key: each for key, each in self._residents.items() if each.number}
            if unused := set(range(1, self._adapters.capacity + 1)) - {
                each.number for each in placed.values()
            }:
                return min(unused)
            key, least_used = min(placed.items(), key=lambda item: item[1].num_users)
            is_wanted = self._residents[wanted].num_users > 0
            if not (is_wanted and least_used.num_users):
                for each in placed.values():
                    each.is_leaving = False
                if is_wanted:
                    return self._residents.pop(key).number
                del self._residents[wanted]
                raise StartupError("Its streams have ended before there was room for it.")
            if not any(each.is_leaving for each in placed.values()):
                least_used.is_leaving = True  # or a steady flow of streams could keep them all for ever
            await self._changed.wait()
