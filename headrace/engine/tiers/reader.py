"""Reads a replica's blocks from whichever of its tiers has them, for a peer or for its own disk.

It runs in any thread and holds nothing, so it neither waits for a step nor takes room from one.
"""

from collections.abc import Callable, Container
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from headrace.engine.block_pool import BlockPool
from headrace.engine.groups import Group, last_common_edge
from headrace.engine.tiers.disk import DiskTier
from headrace.engine.tiers.host import HostTier
from headrace.engine.tiers.loads import CopyError, Rows

if TYPE_CHECKING:
    from headrace.engine.tiers.copier import Copier

_Location = tuple[Container[bytes], Callable[[list[bytes]], Rows]]


class AnyOf:
    def __init__(self, *containers: Container[bytes]) -> None:
        self._containers = containers

    def __contains__(self, block_hash: object) -> bool:
        for each in self._containers:  # noqa: SIM110 - any() takes three times as long
            if block_hash in each:
                return True
        return False


class Reader:
    def __init__(
        self, groups: list[Group], copier: "Copier", host: HostTier | None, disk: DiskTier | None
    ) -> None:
        self._groups, self._block_bytes = groups, copier.block_bytes
        self._in_memory: list[list[_Location]] = []
        self._anywhere: list[list[_Location]] = []
        for number, group in enumerate(groups):
            pools: list[tuple[BlockPool, Callable[[list[int]], Rows]]] = [
                (group.pool, partial(copier.read, number))
            ]
            if host:  # first, which spares the device
                pools.insert(0, (host.pools[number], copier.host_rows(number).__getitem__))
            locations: list[_Location] = [(pool, partial(_read_unheld, pool, copy)) for pool, copy in pools]
            self._in_memory.append(locations)
            self._anywhere.append(
                [*locations, (disk.stored(number), partial(disk.read, number))] if disk else locations
            )

    def depth(self, hashes: list[bytes]) -> int:
        """The last edge where a sequence can resume from this replica's blocks."""
        stored = (AnyOf(*(each for each, _ in locations)) for locations in self._anywhere)
        return last_common_edge(self._groups, hashes, len(hashes), stored)

    def read(self, group: int, hashes: list[bytes]) -> Rows:
        """A chunk's blocks, up to the first that is gone."""
        return self._read(group, hashes, self._anywhere[group])

    def read_from_memory(self, group: int, hashes: list[bytes]) -> Rows:
        return self._read(group, hashes, self._in_memory[group])

    def _read(self, group: int, hashes: list[bytes], locations: list[_Location]) -> Rows:
        parts = []
        for read, run in groupby(
            hashes, lambda each: next((read for stored, read in locations if each in stored), None)
        ):
            if read is None:
                break
            try:
                parts.append(read(wanted := list(run)))
            except CopyError:
                break
            if len(parts[-1]) < len(wanted):
                break
        if len(parts) == 1:
            return parts[0]
        return np.concatenate([np.empty((0, self._block_bytes[group]), np.uint8), *parts])


def _read_unheld(pool: BlockPool, copy: Callable[[list[int]], Rows], hashes: list[bytes]) -> Rows:
    before = pool.locate(hashes)
    rows = copy([block for block, _ in before])
    is_same = [old == new for old, new in zip(before, pool.locate(hashes), strict=False)]
    return rows[: [*is_same, False].index(False)]
