"""Which blocks each live context key wants kept."""

import time
from collections import OrderedDict

from headrace.engine.block_pool import BlockPool

_MOST_KEYS = 10_000


class Contexts:
    def __init__(self, pools: list[BlockPool], ttl_s: float) -> None:
        self._pools, self._ttl_s = pools, ttl_s
        self._live: OrderedDict[str, tuple[float, list[list[bytes]]]] = OrderedDict()  # first to expire first
        self._num_hashes, self._most_hashes = 0, 16 * sum(pool.num_blocks for pool in pools)

    def __len__(self) -> int:
        return len(self._live)

    def __contains__(self, context: str) -> bool:
        return context in self._live

    def keys(self) -> list[str]:
        return list(self._live)

    def keep(self, context: str, hashes: list[list[bytes]]) -> None:
        """These of each pool, in place of what it kept before."""
        for pool, of_pool in zip(self._pools, hashes, strict=True):
            pool.keep(of_pool)
        self.release(context)
        self._live[context] = time.monotonic() + self._ttl_s, hashes
        self._num_hashes += sum(map(len, hashes))
        self.expire()

    def release(self, context: str) -> None:
        _, hashes = self._live.pop(context, (0, []))
        for pool, of_pool in zip(self._pools, hashes, strict=False):
            pool.let_go(of_pool)
        self._num_hashes -= sum(map(len, hashes))

    def expire(self) -> None:
        """Also bounds the memory. Keys can share blocks, so together they may name more than the pool has."""
        while self._live:
            context, (expiry, _) = next(iter(self._live.items()))
            fits = len(self._live) <= _MOST_KEYS and self._num_hashes <= self._most_hashes
            if fits and expiry > time.monotonic():
                return
            self.release(context)
