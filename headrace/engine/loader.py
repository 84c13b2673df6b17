"""Reads weights and adapters in a thread of its own, on every rank, while the engine goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from headrace.protocol.errors import StartupError


class Loader:
    """`agree` gives the least of the ranks' numbers."""

    def __init__(self, name: str, agree: Callable[[int], int]) -> None:
        self._thread, self._agree = ThreadPoolExecutor(1, name), agree
        self._reading: dict[str, Future[Any]] = {}

    def start(self, key: str, read: Callable[[], Any]) -> Future[Any]:
        self._reading[key] = self._thread.submit(read)
        return self._reading[key]

    def finish(self, key: str) -> Any:
        """What was read, or a StartupError if any rank has failed. Raised, it would end a following rank."""
        error = (reading := self._reading.pop(key)).exception()
        if self._agree(int(error is None)):
            return reading.result()
        if isinstance(error, StartupError):
            return error
        return StartupError(f"It cannot be read: {error!r:.300}" if error else "Another rank cannot read it.")
