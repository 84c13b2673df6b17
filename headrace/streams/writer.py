"""A replica's blocking connection, for its publishing thread."""

import json

import redis

from headrace.protocol.cluster import Order, Report
from headrace.streams.keys import OPEN_TTL_S, Keyspace
from headrace.streams.scripts import Write, pack_ids, script


class Writer:
    def __init__(self, keyspace: Keyspace) -> None:
        self._keyspace = keyspace
        self._redis = redis.Redis.from_url(keyspace.url, protocol=2)
        self._append = self._redis.register_script(script("append"))

    def append(self, writes: list[Write]) -> list[int]:
        """One call for all streams. Returns each one's last seq in Redis, or FENCED."""
        keys: list[str] = []
        arguments: list[str | int | bytes] = [OPEN_TTL_S, self._keyspace.finished_ttl_s]
        for write in writes:
            keys += self._keyspace.keys(write.stream_id)
            arguments += (self._keyspace.channel(write.stream_id), write.attempt, write.first_seq)
            arguments += (4 * write.first_token, pack_ids(write.token_ids))
            arguments += (write.text_length, int(write.ends), len(write.events), *write.events)
        lasts: list[int] = self._append(keys, arguments)
        return lasts

    def report(self, cluster_id: str, report: Report) -> list[Order]:
        """Returns what the router has asked of this replica since."""
        with self._redis.pipeline(transaction=False) as both:
            both.publish(self._keyspace.reports_channel(cluster_id), report.to_json())
            both.lpop(self._keyspace.orders(report.status.id), 256)
            _, orders = both.execute()
        return [Order(*json.loads(order)) for order in orders or ()]
