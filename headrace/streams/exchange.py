"""Sorts commands by node, and decides which to send again. It does no I/O, so both clients use it.

redis-py's own clients for Sentinel and Cluster are not used: they pipeline no scripts that a node has yet
to load, and spend more on a command than Redis does.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hiredis import pack_command
from redis import exceptions

from headrace.streams.topology import Layout, Node

TIMEOUT_S = 5
_MOST_TRIES = 4
_MIGRATION_PAUSE_S = 0.05


class Command(NamedTuple):
    """A Redis command. It must be idempotent, since it may be sent twice."""

    key: str  # or channel, which decides the node
    words: tuple[Any, ...]
    source: str = ""  # of the script that an EVALSHA names


def command(name: str, key: str, *arguments: Any) -> Command:
    return Command(key, (name, key, *arguments))


def pack_commands(commands: Iterable[tuple[Any, ...]]) -> bytes:
    return b"".join([pack_command(words) for words in commands])


class Request(NamedTuple):
    node: Node
    indices: Sequence[int]  # of its commands in the exchange
    packed: bytes


def needs_new_connection(reply: Any) -> bool:
    """After a failover the same address may lead to the new primary. A script may wrap READONLY."""
    return isinstance(reply, exceptions.RedisError) and (
        isinstance(reply, exceptions.ConnectionError | exceptions.ReadOnlyError) or "READONLY" in str(reply)
    )


class Exchange:
    def __init__(self, commands: Sequence[Command]) -> None:
        self.replies: list[Any] = [None] * len(commands)  # a RedisError for each that failed
        self.pending: Sequence[int] = range(len(commands))
        self.doubts_layout, self.pause_s = False, 0.0  # before the next try
        self._commands, self._num_tries = list(commands), 0
        self._lost_connection: Exception | None = None

    def requests(self, layout: Layout) -> list[Request]:
        """Packs the pending commands for each node. Give each request's replies to `take`."""
        by_node: dict[Node, list[int]] = {}
        for index in self.pending:
            by_node.setdefault(layout.node_of(self._commands[index].key.encode()), []).append(index)
        self.pending, self.doubts_layout, self.pause_s = [], False, 0.0
        self._num_tries += 1
        return [
            Request(node, indices, pack_commands(self._commands[each].words for each in indices))
            for node, indices in by_node.items()
        ]

    def take(self, request: Request, replies: list[Any]) -> None:
        again = []
        for index, reply in zip(request.indices, replies, strict=True):
            self.replies[index] = reply
            if isinstance(reply, Exception) and self._num_tries < _MOST_TRIES and self._mend(index, reply):
                again.append(index)
        self.pending = [*self.pending, *again]

    def give_up(self, error: Exception) -> None:
        for index in self.pending:
            self.replies[index] = error
        self.pending = []

    def outlived(self) -> Exception | None:
        """The error of a lost connection that a retry got over, so that it can still be counted."""
        if self._lost_connection and not any(isinstance(reply, Exception) for reply in self.replies):
            return self._lost_connection
        return None

    def _mend(self, index: int, error: Exception) -> bool:
        """Whether another try may succeed."""
        if isinstance(error, exceptions.NoScriptError):
            key, words, source = self._commands[index]
            self._commands[index] = Command(key, ("EVAL", source, *words[2:]))
        elif needs_new_connection(error):
            self.doubts_layout, self._lost_connection = True, error
        elif isinstance(error, exceptions.MovedError):
            self.doubts_layout = True
        elif isinstance(error, exceptions.AskError | exceptions.TryAgainError):
            # Its slot is on the move. A stream's keys cannot be used until all have arrived.
            self.doubts_layout, self.pause_s = True, _MIGRATION_PAUSE_S * self._num_tries
        else:
            return False
        return True
