"""The versions of its model's weights that a replica holds. Any that a stream names is read on demand."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from headrace.engine.config import EngineConfig
from headrace.engine.engine import Engine
from headrace.models.files import fetch_tokenizer, fingerprint
from headrace.models.images.encoder import ImageEncoder
from headrace.models.loading import with_rounding
from headrace.models.overrides import Json, with_overrides
from headrace.models.views import link_weights
from headrace.protocol.errors import StartupError
from headrace.protocol.registry import FIRST_WEIGHTS, ModelRecord
from headrace.replica.files import Fetch, opened, temporary_folder
from headrace.replica.worker import Worker


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """Finds the folder of any version."""

    model: str  # its key
    folder: Path  # that its settings name
    overrides: Json
    config: EngineConfig
    fetch: Fetch

    @property
    def first_folder(self) -> Path:
        return with_overrides(self.folder, self.overrides)

    def fingerprint(self) -> str:
        """Of the first weights. An added model's has its name too, since two may have the same files."""
        folder, config = self.first_folder, self.config
        tokenizer = fetch_tokenizer(config.tokenizer) if config.tokenizer else None
        own = fingerprint(folder, with_rounding(folder, config).rounding, tokenizer)
        return sha256(f"{own} {self.model}".encode()).hexdigest()[: len(own)] if self.model else own

    @asynccontextmanager
    async def open(self, key: str, record: ModelRecord, expected: str) -> AsyncIterator[Path]:
        """`expected` is the fingerprint that the first weights must still have."""
        if key == FIRST_WEIGHTS:
            if await asyncio.to_thread(self.fingerprint) != expected:
                raise StartupError(f"The weights in {self.folder} have been replaced since they were loaded.")
            yield self.first_folder
            return
        if (files := record.files.get(key)) is None:
            raise StartupError("Its weights are no longer kept.")
        async with opened(files, self.fetch) as folder, temporary_folder() as view:
            paths = [folder / name for name in files.stamps]
            await asyncio.to_thread(link_weights, view, self.folder, paths, self.overrides)
            try:
                yield view
            except StartupError as error:
                raise StartupError(error.message.replace(str(view), files.folder or "the upload")) from None


class WeightVersions:
    """`encoders` has each version's image encoder, and `load_encoder` reads one from a folder."""

    def __init__(
        self,
        worker: Worker,
        engine: Engine,
        files: ModelFiles,
        encoders: dict[str, ImageEncoder | None],
        load_encoder: Callable[[Path], ImageEncoder | None],
    ) -> None:
        self._worker, self._engine, self._files = worker, engine, files
        self._encoders, self._load_encoder = encoders, load_encoder
        self._held = [engine.config.weights_key]
        self._reading: dict[str, asyncio.Task[None]] = {}
        self._num_users: Counter[str] = Counter()
        self._is_asleep = False
        self._encodes_on_gpu = engine.config.device == "cuda" and any(encoders.values())

    @property
    def is_idle(self) -> bool:
        return not self._num_users

    def has(self, key: str) -> bool:
        return key in self._held and (self._is_asleep or key in self._encoders)

    def hold(self, key: str, over: asyncio.Future[bool]) -> None:
        """It is not dropped before the stream is `over`."""
        self._num_users[key] += 1
        over.add_done_callback(lambda _: self._release(key))

    async def read(self, key: str, record: ModelRecord) -> None:
        """Unless it has it. Raises StartupError."""
        if self.has(key):
            return
        if key not in self._reading:
            self._reading[key] = asyncio.create_task(self._read(key, record))
        await asyncio.shield(self._reading[key])

    async def keep_only(self, keys: Collection[str | None]) -> None:
        """And those that streams have."""
        while unwanted := [key for key in self._held if key not in keys and key not in self._num_users]:
            self._held.remove(key := unwanted[0])
            self._encoders.pop(key, None)
            await self._worker.call(self._engine.runner.weights.drop, key)

    async def prefer(self, key: str) -> None:
        """An idle engine changes to it now, so that the first stream need not wait for that."""
        if self.is_idle and self.has(key) and self._engine.runner.weights.active != key:
            await self._worker.call(self._engine.runner.weights.activate, key)

    async def sleep(self, level: int) -> None:
        """Once it is idle. At level 2 the host's memory is freed too."""
        self._is_asleep = True
        if level > 1:
            await self.keep_only(())
        if self._encodes_on_gpu:
            self._encoders.clear()
        await self._worker.call(self._engine.sleep)

    async def wake(self) -> None:
        await self._worker.call(self._engine.wake)
        self._is_asleep = False

    def _release(self, key: str) -> None:
        if count := self._num_users.pop(key) - 1:
            self._num_users[key] = count

    async def _read(self, key: str, record: ModelRecord) -> None:
        weights, is_new = self._engine.runner.weights, key not in self._held
        try:
            async with self._files.open(key, record, self._engine.runner.info.fingerprint) as folder:
                if not (self._is_asleep and self._encodes_on_gpu):
                    self._encoders[key] = await asyncio.to_thread(self._load_encoder, folder)
                if is_new:
                    await self._worker.read(weights, key, folder)
        except BaseException:
            self._encoders.pop(key, None)
            if is_new and key in weights:
                await self._worker.call(weights.drop, key)
            raise
        finally:
            del self._reading[key]
        if is_new:
            self._held.append(key)
