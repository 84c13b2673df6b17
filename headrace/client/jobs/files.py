"""Changes a file so that a kill or a full disk leaves it whole."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


def lock(file: IO[bytes], path: Path) -> bool:
    """False if another process has it, or replaced or removed the file at `path` since it was opened."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except (BlockingIOError, FileNotFoundError):
        return False


def append(file: IO[bytes], data: bytes) -> None:
    """All of it or none, and unbuffered. The file is open for appending."""
    size, rest = os.fstat(file.fileno()).st_size, memoryview(data)
    try:
        while rest:
            rest = rest[os.write(file.fileno(), rest) :]
    except OSError:
        with suppress(OSError):
            os.ftruncate(file.fileno(), size)
        raise


def temporary_path(path: Path) -> Path:
    """Always the same, so that the next run can remove what a kill left. The caller holds a lock."""
    target = path.resolve()
    return target.with_name(f".{target.name}.tmp")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Gives a new file, which takes the place of `path` once it is whole and on disk."""
    temporary = temporary_path(path)
    try:
        with temporary.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path.resolve())
    finally:
        temporary.unlink(missing_ok=True)
