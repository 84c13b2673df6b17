"""Reads a job's lines as JSON Lines, CSV or plain text. Each reader yields a row's line, and its fields."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from headrace.protocol.errors import InvalidRequestError

Json = dict[str, Any]
Lines = Iterator[str]
Parsed = Iterator[tuple[int, Json | str]]  # a string says why the row cannot be read

_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_SEPARATORS = ",;\t|"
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
_COLUMNS = {name.replace("_", ""): name for name in (*_TEXT_COLUMNS, *_JSON_COLUMNS)}
_COLUMN_NAME = re.compile(r"[\w.-]*( [\w.-]+)?")
_LONGEST_CELL = 8 << 20


def guess_format(suffix: str, first_line: str) -> str:
    """By the suffix, and else by the first line that is not blank."""
    if suffix not in (".csv", ".tsv", ".jsonl") and re.match(r"\s*\[\s*(\{|$)", first_line):
        raise InvalidRequestError("It is a JSON array. A job takes JSON Lines: one object on each line.")
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    if re.match(r'\s*\{\s*"' if suffix == ".txt" else r"\s*\{", first_line):
        return "jsonl"
    separator = _separator(first_line)
    is_header = separator and all(map(_COLUMN_NAME.fullmatch, _names(first_line, separator)))
    return "csv" if is_header or first_line.startswith("sep=") else "text"


def read_text(lines: Lines) -> Parsed:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield number, {"prompt": line.removesuffix("\n")}


def read_jsonl(lines: Lines) -> Parsed:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                fields = json.loads(line)
            except json.JSONDecodeError as error:
                yield number, f"It is not JSON: {error.msg} at column {error.pos + 1}."
            except (ValueError, RecursionError):
                yield number, "It nests too deeply, or has too long a number."
            else:
                yield number, fields if isinstance(fields, dict) else "It is not a JSON object."


def read_csv(lines: Lines) -> Parsed:
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    # Spreadsheets may write a line such as "sep=;" first.
    offset, header = next((each for each in filled if not each[1].startswith("sep=")), (0, ""))
    if not header:
        return
    if not (separator := _separator(header)):
        raise InvalidRequestError(f"The header on line {offset} has no column named `prompt`.")
    titles = _names(header, separator)
    names = [_COLUMNS.get(re.sub(r"[\s_-]", "", title), title) for title in titles]
    if twice := [name for name in _COLUMNS.values() if names.count(name) > 1]:
        raise InvalidRequestError(f"The header on line {offset} has `{twice[0]}` twice.")

    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    # With one column, the program that wrote the file had no reason to quote a comma.
    delimiter = separator if len(names) > 1 else "\0"
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=f"{separator} " in header)
    while True:
        number = offset + reader.line_num + 1
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            if offset + reader.line_num > number:  # so it is unknown where the next row begins
                raise InvalidRequestError(f"A quote on line {number} is not closed properly.") from None
            yield number, f"It is not CSV: {error}."
            continue
        has_swallowed_rows = delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells)
        if has_swallowed_rows:
            raise InvalidRequestError(f"A quote on line {number} is not closed in its own row.")
        if "".join(cells[len(names) :]).strip():
            yield number, f"It has {len(cells)} cells, and the header has {len(names)}."
        elif "".join(cells).strip() and [cell.strip().lower() for cell in cells] != titles:
            yield number, _fields(dict(zip_longest(names, cells, fillvalue="")))


def _separator(header: str) -> str | None:
    fitting = (each for each in _SEPARATORS if "prompt" in _names(header, each))
    return max(fitting, key=lambda each: len(_names(header, each)), default=None)


def _names(header: str, separator: str) -> list[str]:
    cells = next(csv.reader([header[:100_000]], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip().lower() for cell in cells]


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


READERS: dict[str, Callable[[Lines], Parsed]] = {"jsonl": read_jsonl, "csv": read_csv, "text": read_text}
