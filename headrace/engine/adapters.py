"""The LoRA adapters that are on the device. Whoever drives the engine chooses each one's number."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import torch

from headrace.engine.config import EngineConfig
from headrace.engine.loader import Loader
from headrace.models.decoder import Decoder
from headrace.models.lora.packing import load_adapter
from headrace.ops.batch import Ints
from headrace.ops.memory import host_bytes
from headrace.ops.table import SlotTable
from headrace.protocol.errors import StartupError

logger = logging.getLogger(__name__)

_DEFAULT_COUNT = 16
_DEFAULT_SHARE = 1 / 8  # of the memory
_WORDS_AT_A_TIME = 8 << 20  # so that a large adapter holds no step up for long


def table_shape(decoder: Decoder, config: EngineConfig) -> tuple[int, int]:
    """Of `SlotTable.adapters`."""
    assert decoder.sites
    size = decoder.sites.most_bytes(decoder.backend.adapter_dtype)
    if config.max_loras:
        return config.max_loras, size // 4
    on_gpu = config.device == "cuda"
    memory = torch.cuda.get_device_properties(0).total_memory * config.num_gpus if on_gpu else host_bytes()
    count = min(max(int(memory * _DEFAULT_SHARE) // size, 1), _DEFAULT_COUNT)
    if count < _DEFAULT_COUNT:
        logger.warning("Memory holds only %d adapters at once. Lower --max-lora-rank for more.", count)
    return count, size // 4


class Adapters:
    """An adapter is read in another thread, and then written to the device between steps."""

    def __init__(
        self, decoder: Decoder, table: SlotTable, agree: Callable[[int], int], tell_ranks: Callable[..., None]
    ) -> None:
        assert decoder.sites
        self.capacity, self._table = len(table.adapters), table
        self._read = partial(load_adapter, sites=decoder.sites, dtype=decoder.backend.adapter_dtype)
        self._loader, self._tell_ranks = Loader("adapters", agree), tell_ranks
        self._unwritten: dict[str, tuple[Ints, int]] = {}  # each one's row, and how much of it is written

    def start_reading(self, key: str, folder: Path) -> Future[Any]:
        self._tell_ranks("adapters.start_reading", key, folder)
        return self._loader.start(key, partial(self._read, folder))

    def finish_reading(self, key: str) -> StartupError | None:
        self._tell_ranks("adapters.finish_reading", key)
        row = self._loader.finish(key)
        if isinstance(row, StartupError):
            return row
        self._unwritten[key] = row, 0
        return None

    def write(self, key: str, number: int) -> bool:
        """A piece of it. True once it is whole. No sequence may have this number meanwhile."""
        self._tell_ranks("adapters.write", key, number)
        row, start = self._unwritten.pop(key)
        end = start + _WORDS_AT_A_TIME
        self._table.device.write(self._table.adapters[number - 1, start:], row[start:end])
        if end < len(row):
            self._unwritten[key] = row, end
        return end >= len(row)  # on every rank, since their shares have one size

    def discard(self, key: str) -> None:
        """One that was read, and is not to be written."""
        self._tell_ranks("adapters.discard", key)
        self._unwritten.pop(key, None)
