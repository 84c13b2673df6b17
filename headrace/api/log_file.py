"""A file or a pipe that several gateways append lines to. A full pipe does not block it."""

import fcntl
import logging
import os
import select
from contextlib import suppress

from headrace.protocol.tally import Tally

logger = logging.getLogger("ray.serve.headrace.log_file")

ROTATE_BYTES = 64 << 20
MOST_WAITING_BYTES = 4 << 20


def open_log(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY, 0o600)


class LogFile:
    """It opens the path for each batch of lines, so anyone may move the file away."""

    def __init__(self, path: str, tally: Tally) -> None:
        self._path, self._tally = path, tally
        self._waiting = bytearray()
        self._is_failing = False

    def append(self, lines: list[bytes]) -> bool:
        """False if some are still waiting, for a slow reader or after an error."""
        if len(self._waiting) < MOST_WAITING_BYTES:
            self._waiting += b"".join(line + b"\n" for line in lines)
        elif lines:
            self._tally.add("dropped_log_lines", len(lines))
        try:
            if self._is_failing:  # as on a node that lacks the folder
                os.makedirs(os.path.dirname(self._path), exist_ok=True)
            descriptor = open_log(self._path)
            try:
                self._write_waiting(descriptor)
                self._rotate(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if not self._is_failing:
                logger.warning("Cannot write the request log %s: %s.", self._path, error.strerror)
            self._is_failing = True
        else:
            self._is_failing = False
        return not self._waiting

    def _write_waiting(self, descriptor: int) -> None:
        """Whole lines, and no more at once than a pipe keeps apart from other writers'."""
        with suppress(BlockingIOError):
            while self._waiting:
                end = self._waiting.rfind(b"\n", 0, select.PIPE_BUF) + 1 or len(self._waiting)
                del self._waiting[: os.write(descriptor, self._waiting[:end])]

    def _rotate(self, descriptor: int) -> None:
        """A link, such as /proc/1/fd/1, leads to a file that is someone else's to move."""
        opened = os.fstat(descriptor)
        if opened.st_size >= ROTATE_BYTES:
            with suppress(BlockingIOError, FileNotFoundError):  # another gateway is doing it, or has
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(opened, os.lstat(self._path)):
                    os.replace(self._path, f"{self._path}.1")
