"""Reads a job's input as CSV, the way that spreadsheets and people write it."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice, zip_longest
from typing import NamedTuple, TextIO

from headrace.client.jobs.rows import Entry, Json, read_lines
from headrace.protocol.errors import InvalidRequestError

# These columns make a row's digest. With one more, the earlier outputs of a file that has it would not match.
_TEXT_COLUMNS = ("id", "prompt", "system", "stop", "regex", "grammar", "context_key", "cache_salt")
_INTEGER_COLUMNS = ("max_tokens", "top_k", "seed")
_FRACTION_COLUMNS = (
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_JSON_COLUMNS = (*_INTEGER_COLUMNS, *_FRACTION_COLUMNS, "json_schema", "ignore_eos")
COLUMNS = (*_TEXT_COLUMNS, *_JSON_COLUMNS)

_SEPARATORS = ",;\t|"
_COLUMN_NAME = re.compile(r"[\w.-]*( [\w.-]+)?")
_MAX_TITLE_LINES = 20
_MAX_CELL_CHARACTERS = 8 << 20


def fold(name: str) -> str:
    """The same for `max_tokens`, `Max Tokens` and `maxTokens`."""
    return re.sub(r"[\s_-]", "", name.lower())


_COLUMNS_BY_FOLDED_NAME = {fold(name): name for name in COLUMNS}


@lru_cache(maxsize=1024)
def column_named(title: str) -> str | None:
    return _COLUMNS_BY_FOLDED_NAME.get(fold(title))


class Header(NamedTuple):
    line: int
    text: str
    separator: str
    has_title: bool  # above it


def is_header(line: str) -> bool:
    """Whether a file of unknown format that begins with this line is CSV. A sentence is no header."""
    if line.startswith("sep="):
        return True
    separator = _separator(line)
    return bool(separator and all(map(_COLUMN_NAME.fullmatch, _titles(line, separator))))


def read_csv(file: TextIO) -> Iterator[Entry]:
    if not (header := find_header(lines := read_lines(file))):
        if first := next((number for number, _ in _filled(read_lines(file))), None):
            raise InvalidRequestError(f"The header on line {first} has no column named `prompt`.")
        return
    titles = _titles(header.text, header.separator)
    names = _column_names(titles, header.line)
    # With one column, the program that wrote the file had no reason to quote a comma.
    delimiter = header.separator if len(names) > 1 else "\0"

    for number, cells in _split(lines, header, delimiter):
        if isinstance(cells, str):
            yield Entry(number, cells)
        elif "".join(cells[len(names) :]).strip():
            yield Entry(number, f"It has {len(cells)} cells, and the header has {len(names)}.")
        elif "".join(cells).strip() and not _repeats(cells, titles):
            row = dict(zip_longest(names, cells[: len(names)], fillvalue=""))
            extras = {
                name: cell
                for (name, cell), title in zip(row.items(), titles, strict=True)
                if name not in COLUMNS and (title or cell)
            }
            yield Entry(number, _fields(row), extras)


def find_header(lines: Iterator[str]) -> Header | None:
    """The first line that names a `prompt` column. Below a title, one that begins with a number is data."""
    for position, (number, line) in enumerate(islice(_filled(lines), _MAX_TITLE_LINES + 1)):
        has_title = position > 0
        if (separator := _separator(line)) and not (has_title and _titles(line, separator)[0].isdecimal()):
            return Header(number, line, separator, has_title)
    return None


def _filled(lines: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Without the blank ones, or a line such as "sep=;", which spreadsheets may write first."""
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip() and line[:4] != "sep=")


def _separator(line: str) -> str | None:
    """The one that gives a `prompt` column and the most others."""
    fitting = (each for each in _SEPARATORS if "prompt" in map(str.lower, _titles(line, each)))
    return max(fitting, key=lambda each: len(_titles(line, each)), default=None)


def _titles(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _column_names(titles: list[str], line: int) -> list[str]:
    names = [column_named(title) or title for title in titles]
    if twice := [name for name in names if name in COLUMNS and names.count(name) > 1]:
        raise InvalidRequestError(f"The header on line {line} has `{twice[0]}` twice.")
    return distinct_names(names)


def distinct_names(titles: list[str]) -> list[str]:
    """A second `note` becomes `note_2`, and an untitled third column `column_3`."""
    names: list[str] = []
    for position, title in enumerate(titles, 1):
        name = first_choice = title or f"column_{position}"
        copies = 1
        while name in names:
            copies += 1
            name = f"{first_choice}_{copies}"
        names.append(name)
    return names


def _split(lines: Iterator[str], header: Header, delimiter: str) -> Iterator[tuple[int, list[str] | str]]:
    """Each row's first line, and its cells or why it has none."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    is_spaced = f"{header.separator} " in header.text
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    while True:
        number = header.line + reader.line_num + 1
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            if header.line + reader.line_num > number:  # so it is unknown where the next row begins
                raise InvalidRequestError(f"A quote on line {number} is not closed properly.") from None
            yield number, f"It is not CSV: {error}."
            continue
        has_swallowed_rows = delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells)
        if has_swallowed_rows:
            raise InvalidRequestError(f"A quote on line {number} is not closed in its own row.")
        yield number, cells


def _repeats(cells: list[str], titles: list[str]) -> bool:
    """Files that were joined have the header several times."""
    return [cell.strip().lower() for cell in cells] == [title.lower() for title in titles]


def _fields(cells: dict[str, str]) -> Json | str:
    fields: Json = {name: cells[name] for name in _TEXT_COLUMNS if cells.get(name) or name == "prompt"}
    for name in _JSON_COLUMNS:
        if text := cells.get(name, "").strip():
            if name in _INTEGER_COLUMNS and re.fullmatch(r"\d{1,3}([.,\s]\d{3})+", text):
                return f"Its `{name}` is {text}. Write a whole number without separators."
            fields[name] = text  # the cluster says what is wrong with it
            with suppress(ValueError, RecursionError):
                fields[name] = json.loads(text.replace(",", ".") if name in _FRACTION_COLUMNS else text)
    return fields
