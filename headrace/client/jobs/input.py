"""A job's input. It is read more than once, and never held whole."""

import json
import logging
import os
import shutil
import sys
import tempfile
from array import array
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO

from headrace.client.jobs.binary import refuse_binary
from headrace.client.jobs.formats import READERS, doubts_about, guess_format
from headrace.client.jobs.keys import Keys, respell
from headrace.client.jobs.rows import Row, as_text, explain_duplicate, make_rows
from headrace.client.jobs.values import as_json
from headrace.protocol.errors import InvalidRequestError

logger = logging.getLogger(__name__)

_WINDOW_ROWS, _WINDOW_CHARACTERS = 2048, 16 << 20


class Input:
    """Opening it reads it once, so that what is wrong with it as a whole is refused before any work."""

    def __init__(
        self, path: str | Path, format: str | None, stack: ExitStack, keep: Collection[str] = ()
    ) -> None:
        if format is not None and format not in READERS:
            raise InvalidRequestError(f"The format is one of {', '.join(READERS)}, not {format!r}.")
        self.name = "Standard input" if path == "-" else str(path)
        self.bytes = _open(path, stack)
        self._file = stack.enter_context(as_text(self.bytes))
        self._keep = keep
        self.digests = array("Q")
        self.is_openai_batch: bool | None = None  # as the first row that asks for anything is
        try:
            self.format = format or guess_format(Path(path).suffix.lower(), self._file)
            if self.format != "parquet":
                refuse_binary(self.bytes)
            self.keys = Keys(self._scan(), keep, self.format == "csv", bool(self.is_openai_batch))
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{self.name}: {error.message}") from None
        for warning in (*doubts_about(self.format, self._file), *self.keys.warnings):
            logger.warning("%s: %s", self.name, warning)

    def _scan(self) -> Collection[str]:
        """Notes each row's digest and id, and returns every key that any row has, in order."""
        names: dict[str, None] = {}
        id_hashes = array("q")
        is_garbled = False
        for row in self._rows():
            self.digests.append(row.digest)
            id_hashes.append(hash(row.id_text))
            names |= dict.fromkeys([*row.fields, *row.extras])
            if self.is_openai_batch is None and row.fields.keys() & {"prompt", "messages", "body"}:
                self.is_openai_batch = not row.fields.keys() & {"prompt", "messages"}
            if self.format == "csv" and not is_garbled and as_json(row.extras) != row.extras:
                is_garbled = True
                logger.warning("%s: Line %d is not UTF-8, so \ufffd replaces letters.", self.name, row.line)
        self._shared_id_hashes = _repeated(id_hashes)
        return names

    def is_file(self, path: Path) -> bool:
        return path.exists() and os.path.samestat(os.fstat(self._file.fileno()), path.stat())

    def rows(self) -> Iterator[Row]:
        rows = self._rows()
        for digest in self.digests:
            if not (row := next(rows, None)) or row.digest != digest:
                raise InvalidRequestError(f"{self.name} changed while the job ran.")
            is_unreadable = row.fault and not row.has_own_id
            if is_unreadable and hash(row.id_text) in self._shared_id_hashes:  # it must still fail alone
                row = replace(row, id=f"{row.unit} {row.line}")
            yield self.keys.divide(row)

    def check_ids(self, is_done: bytearray) -> None:
        """Rows that an earlier release has both answered pass, since a new id would disown its answer."""
        if not self._shared_id_hashes:
            return
        seen: dict[str, Row] = {}
        for row in self.rows():
            if hash(row.id_text) not in self._shared_id_hashes:
                continue
            first = seen.setdefault(row.id_text, replace(row, fields={}, extras={}))
            if first.number != row.number and not (is_done[first.number] and is_done[row.number]):
                cause = explain_duplicate(first.line, row, not (first.has_own_id and row.has_own_id))
                unanswered = first if is_done[row.number] else row
                raise InvalidRequestError(f"{self.name}: {cause} Give {row.unit} {unanswered.line} another.")

    def _rows(self) -> Iterator[Row]:
        read, unit = READERS[self.format]
        return (respell(row, self._keep) for row in make_rows(read(self._file), unit))


def _open(path: str | Path, stack: ExitStack) -> IO[bytes]:
    """A pipe is copied to a file without a name, so that it can be read again."""
    file = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))  # noqa: SIM115
    if path != "-" and file.seekable():
        return file
    try:
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            return open(os.dup(copy.fileno()), "rb")
    except OSError as error:
        folder = tempfile.gettempdir()
        raise InvalidRequestError(f"Cannot copy the piped input to {folder}: {error.strerror}.") from None


def _repeated(values: "array[int]") -> set[int]:
    """By sorting in place, since a set of them all would take ten times the memory."""
    import numpy as np

    ordered = np.frombuffer(values, np.int64)
    ordered.sort()
    return set(ordered[1:][ordered[1:] == ordered[:-1]].tolist())


def grouped(rows: Iterable[Row]) -> Iterator[Row]:
    """Sorts them within a window, which brings those that share a prefix together."""
    window: list[Row] = []
    size = 0
    for row in rows:
        window.append(row)
        size += row.size
        if len(window) == _WINDOW_ROWS or size > _WINDOW_CHARACTERS:
            yield from sorted(window, key=_prefix)
            window, size = [], 0
    yield from sorted(window, key=_prefix)


def _prefix(row: Row) -> str:
    body = row.fields["body"] if isinstance(row.fields.get("body"), dict) else row.fields
    parts = ("cache_salt", "tools", "system", "images", "messages", "prompt", "input")
    return json.dumps([body.get(name) for name in parts], ensure_ascii=False, sort_keys=True)
