"""A replica's blocking connection, for its publishing thread."""

import redis

from headrace.streams.keys import Keyspace
from headrace.streams.scripts import Write, append_arguments, script


class Writer:
    def __init__(self, keyspace: Keyspace) -> None:
        self._keyspace = keyspace
        self._redis = redis.Redis.from_url(keyspace.url, protocol=2)
        self._append = self._redis.register_script(script("append"))

    def append(self, writes: list[Write]) -> list[int]:
        """One call for all streams. Returns each one's last seq in Redis, or FENCED."""
        lasts: list[int] = self._append(*append_arguments(self._keyspace, writes))
        return lasts

    def report(self, cluster_id: str, report: str) -> None:
        self._redis.publish(self._keyspace.reports_channel(cluster_id), report)
