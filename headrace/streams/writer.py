"""A replica's blocking connection to Redis, for its output thread."""

from typing import Any

from headrace.protocol.cluster import Order, Report
from headrace.streams.blocking import BlockingRedisClient
from headrace.streams.exchange import Command, command
from headrace.streams.keys import Keyspace
from headrace.streams.scripts import FENCED, Scripts, Write, pack_ids

_MOST_ORDERS = 256
_DAMAGED = ("WRONGTYPE", "specified in XADD")  # errors that concern only one stream's keys


class Writer:
    """Raises RedisError where Redis fails, which it has then logged and counted."""

    def __init__(self, keyspace: Keyspace) -> None:
        self._keyspace, self._scripts = keyspace, Scripts(keyspace)
        self._redis = BlockingRedisClient(keyspace.url)

    @property
    def num_errors(self) -> int:
        return self._redis.errors.count

    def append(self, writes: list[Write]) -> list[int]:
        """Appends the streams' events in one round trip. Returns each one's last seq in Redis, or FENCED."""
        return self._last_seqs(writes, self._execute(self._append_commands(writes)))

    def report(self, cluster_id: str, report: Report) -> list[Order]:
        """Publishes a report. Returns the router's orders since the last one."""
        return _orders(self._execute(self._report_commands(cluster_id, report))[1])

    def send(
        self, writes: list[Write], cluster_id: str, report: Report | None
    ) -> tuple[list[int], list[Order]]:
        """Does `report` and then `append`, in one round trip where Redis keeps their order."""
        if report is None:
            return self.append(writes), []
        publish, take_orders = self._report_commands(cluster_id, report)
        if self._keyspace.is_cluster:  # whose nodes keep no order among them
            self._execute([publish])
            *appended, orders = self._execute([*self._append_commands(writes), take_orders])
        else:
            _, *appended, orders = self._execute([publish, *self._append_commands(writes), take_orders])
        return self._last_seqs(writes, appended), _orders(orders)

    def _report_commands(self, cluster_id: str, report: Report) -> list[Command]:
        return [
            command(self._keyspace.publish, self._keyspace.reports_channel(cluster_id), report.to_json()),
            command("LPOP", self._keyspace.orders(report.status.id), _MOST_ORDERS),
        ]

    def _append_commands(self, writes: list[Write]) -> list[Command]:
        calls = [
            (
                each.stream_id,
                each.attempt,
                each.first_seq,
                each.events,
                4 * each.first_token,
                pack_ids(each.token_ids),
                each.text_length,
                each.ends,
                each.first_token_ms or False,
            )
            for each in writes
        ]
        return self._scripts.for_streams("append", calls)

    def _execute(self, commands: list[Command]) -> list[Any]:
        replies = self._redis.execute(commands)
        for reply in replies:
            if isinstance(reply, Exception):
                self._redis.errors.note(reply)
                raise reply
        return replies

    def _last_seqs(self, writes: list[Write], replies: list[Any]) -> list[int]:
        last_seqs = self._scripts.by_stream(replies, len(writes))
        for index, last in enumerate(last_seqs):
            if isinstance(last, Exception):
                self._redis.errors.note(last)
                if not any(sign in str(last) for sign in _DAMAGED):
                    raise last
                last_seqs[index] = FENCED
        return last_seqs


def _orders(stored: list[bytes] | None) -> list[Order]:
    return [order for order in map(Order.from_json, stored or ()) if order is not None]
