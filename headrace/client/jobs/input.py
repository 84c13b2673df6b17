"""A job's input. It is read twice, and never held whole."""

import io
import json
import os
import shutil
import sys
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import IO

from headrace.client.jobs.formats import READERS, Json, guess_format
from headrace.protocol.errors import InvalidRequestError

_WINDOW_ROWS, _WINDOW_CHARACTERS = 2048, 16 << 20


@dataclass(frozen=True, slots=True)
class Row:
    number: int  # among the rows, from 0
    line: int
    id: str | int | float
    fields: Json
    digest: int
    size: int
    fault: str = ""  # why it cannot be sent


class Input:
    """Opening it reads it once, so that what is wrong with it as a whole is refused before any work."""

    def __init__(self, path: str | Path, format: str | None, stack: ExitStack) -> None:
        if format is not None and format not in READERS:
            raise InvalidRequestError(f"The format is one of {', '.join(READERS)}, not {format!r}.")
        self.name = "Standard input" if path == "-" else str(path)
        # Bytes that are not UTF-8 fail their own row only.
        self._file = stack.enter_context(io.TextIOWrapper(_open(path), "utf-8", "surrogateescape"))
        self.digests = array("Q")
        self.is_openai_batch: bool | None = None  # as the first row that asks for anything is
        try:
            first = next((line for line in self._lines() if line.strip()), "")
            self._read = READERS[format or guess_format(Path(path).suffix.lower(), first)]
            for row in self._rows():
                self.digests.append(row.digest)
                if self.is_openai_batch is None and row.fields.keys() & {"prompt", "messages", "body"}:
                    self.is_openai_batch = not row.fields.keys() & {"prompt", "messages"}
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{self.name}: {error.message}") from None

    def is_file(self, path: Path) -> bool:
        return path.exists() and os.path.samestat(os.fstat(self._file.fileno()), path.stat())

    def rows(self) -> Iterator[Row]:
        rows = self._rows()
        for digest in self.digests:
            if not (row := next(rows, None)) or row.digest != digest:
                raise InvalidRequestError(f"{self.name} changed while the job ran.")
            yield row

    def _rows(self) -> Iterator[Row]:
        for number, (line, parsed) in enumerate(self._read(self._lines())):
            yield _row(number, line, parsed)

    def _lines(self) -> Iterator[str]:
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if "\0" in line:
                raise InvalidRequestError(f"Line {number} has a zero byte, as UTF-16 does. Save it as UTF-8.")
            yield line.removeprefix("\ufeff")  # files that were joined have several


def _open(path: str | Path) -> IO[bytes]:
    file = sys.stdin.buffer if path == "-" else open(path, "rb")  # noqa: SIM115
    if path != "-" and file.seekable():
        return file
    shutil.copyfileobj(file, copy := tempfile.TemporaryFile())  # noqa: SIM115
    return copy


def _row(number: int, line: int, parsed: Json | str) -> Row:
    fields, fault = (parsed, "") if isinstance(parsed, dict) else ({}, parsed)
    text = json.dumps(parsed, ensure_ascii=False, sort_keys=True)
    own_id = fields.pop("custom_id" if "custom_id" in fields else "id", None)
    try:
        json.dumps(own_id, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        own_id, fault = None, "Its id is neither a finite number nor UTF-8 text."
    try:
        text.encode()
    except UnicodeEncodeError:
        fault = "It is not UTF-8."
    id = line if own_id is None else own_id
    digest = blake2b(f"{id} {text}".encode(errors="surrogatepass"), digest_size=8).digest()
    return Row(number, line, id, fields, int.from_bytes(digest), len(text), fault)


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
