"""From a file's bytes to its rows, for jobs and for the gateway's batches."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import IO, Any, NamedTuple, TextIO

from headrace.protocol.errors import InvalidRequestError

Json = dict[str, Any]


class Entry(NamedTuple):
    """A row as a format's reader gives it."""

    line: int  # in a format without lines, its position from 1
    fields: Json | str  # a string says why the row cannot be read
    extras: Json | None = None  # values for the output only. The digest does not cover them


@dataclass(frozen=True, slots=True)
class Row:
    number: int  # among the rows, from 0
    line: int
    id: str | int | float
    fields: Json
    digest: int  # stored in the output, so the same row must have the same one in every release
    size: int
    fault: str = ""  # why it cannot be sent
    has_own_id: bool = True  # or else its id is its line
    extras: Json = field(default_factory=dict)  # copied to its output
    unit: str = "line"  # what `line` counts, in messages

    @property
    def id_text(self) -> str:
        """The same for ids that a reader of the output could take for each other: 1, 1.0 and "1"."""
        if isinstance(self.id, float) and self.id.is_integer():
            return str(int(self.id))
        return self.id if isinstance(self.id, str) else json.dumps(self.id, sort_keys=True)


def as_text(file: IO[bytes]) -> TextIO:
    """Bytes that are not UTF-8 fail their own row only."""
    return io.TextIOWrapper(file, "utf-8", "surrogateescape")


def read_lines(file: IO[str], longest: int = -1) -> Iterator[str]:
    """From the start. A line of more than `longest` characters comes in pieces."""
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(longest), ""), 1):
        if "\0" in line:
            raise InvalidRequestError(f"Line {number} has a zero byte, so the file is not UTF-8 text.")
        yield line.removeprefix("\ufeff")  # files that were joined have several


def make_rows(entries: Iterator[Entry], unit: str = "line") -> Iterator[Row]:
    for number, entry in enumerate(entries):
        yield _row(number, entry, unit)


def explain_duplicate(first_line: int, row: Row, has_default: bool = False) -> str:
    message = f"{row.unit.title()}s {first_line} and {row.line} have the same id, {row.id_text[:80]!r}."
    return message + (f" A row without an id has its {row.unit} number." if has_default else "")


def _row(number: int, entry: Entry, unit: str) -> Row:
    line, parsed, extras = entry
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
    size, has_own_id = len(text) + (len(repr(extras)) if extras else 0), own_id is not None
    return Row(number, line, id, fields, int.from_bytes(digest), size, fault, has_own_id, extras or {}, unit)
