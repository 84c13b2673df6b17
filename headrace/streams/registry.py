"""The registry in Redis, and a process's copy of it."""

from headrace.protocol.batching import Batcher
from headrace.protocol.registry import Registry
from headrace.streams.client import RedisClient

_TTL_S = 86_400  # which the manager renews


class StoredRegistry:
    """`latest` has no models until one is read. It outlives a Redis that loses or rolls back its own."""

    def __init__(self, redis: RedisClient, cluster_id: str) -> None:
        self.latest = Registry()
        self._redis, self._key = redis, redis.keyspace.registry(cluster_id)
        self._refresh = Batcher(self._refresh_for_all)

    async def read(self) -> Registry:
        """With every change that was made before this call. Callers that come together share a round trip."""
        await self._refresh(None)
        return self.latest

    async def write(self, registry: Registry) -> bool:
        """False if a later revision is stored."""
        stored = await self._redis.run("register", self._key, registry.revision, registry.to_json(), _TTL_S)
        if is_stored := int(stored) == registry.revision:
            self._take(registry)
        return is_stored

    async def renew(self) -> None:
        """Also puts `latest` back where Redis has lost it."""
        if int(await self._redis.hget(self._key, "revision") or 0) < self.latest.revision:
            await self.write(self.latest)
        await self._redis.expire(self._key, _TTL_S)

    async def delete(self) -> None:
        await self._redis.delete(self._key)

    async def _refresh_for_all(self, callers: list[None]) -> list[None]:
        if int(await self._redis.hget(self._key, "revision") or 0) > self.latest.revision and (
            stored := await self._redis.hget(self._key, "registry")
        ):
            assert isinstance(stored, bytes)
            self._take(Registry.from_json(stored))
        return callers

    def _take(self, registry: Registry) -> None:
        if registry.revision > self.latest.revision:
            self.latest = registry
