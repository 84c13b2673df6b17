"""The formats of a job's input, and how a file's format is told. A new format is a line in `READERS`."""

import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TextIO

from headrace.client.jobs.binary import is_parquet
from headrace.client.jobs.csv_input import find_header, is_header, read_csv
from headrace.client.jobs.json_input import read_json, read_jsonl
from headrace.client.jobs.parquet import read_parquet
from headrace.client.jobs.rows import Entry, read_lines

_HEAD_CHARACTERS = 1 << 20
_ARRAY = re.compile(r"\[\s*(\{|\n|\]\s*\Z)")  # and not a line of text such as "[INST] Hello"
_INDENTED_OBJECT = re.compile(r'\{ *\n\s+"')


class Reader(NamedTuple):
    read: Callable[[TextIO], Iterator[Entry]]
    unit: str  # what messages and default ids count


def read_text(file: TextIO) -> Iterator[Entry]:
    for number, line in enumerate(read_lines(file), 1):
        if line.strip():
            yield Entry(number, {"prompt": line.removesuffix("\n")})


READERS = {
    "jsonl": Reader(lambda file: read_jsonl(read_lines(file)), "line"),
    "json": Reader(read_json, "row"),
    "csv": Reader(read_csv, "line"),
    "parquet": Reader(lambda file: read_parquet(file.buffer), "row"),
    "text": Reader(read_text, "line"),
}


def guess_format(suffix: str, file: TextIO) -> str:
    """By the suffix, and by how the file begins where the suffix leaves it open."""
    if suffix == ".parquet" or is_parquet(file.buffer):
        return "parquet"
    if suffix in (".csv", ".tsv"):
        return "csv"
    file.seek(0)
    head = file.read(_HEAD_CHARACTERS).replace("\ufeff", "").lstrip()
    first_line, _, rest = head.partition("\n")
    if suffix in (".jsonl", ".ndjson") and rest.strip() and _is_json(first_line):
        return "jsonl"
    if _ARRAY.match(head):
        return "json"
    if suffix == ".json" and not head.startswith("{") and re.search(r"^\[", head, re.MULTILINE):
        return "json"  # also below a comment, which is then named as the one fault
    if suffix != ".txt" and _INDENTED_OBJECT.match(head):
        return "json"
    if suffix in (".jsonl", ".ndjson", ".json"):
        return "jsonl"
    if re.match(r'\{\s*"' if suffix == ".txt" else r"\{", first_line):
        return "jsonl"
    return "csv" if is_header(first_line) else "text"


def doubts_about(format: str, file: TextIO) -> list[str]:
    """Warnings about a header that is not on the first line, where the file could be meant either way."""
    if format not in ("csv", "text") or not (header := find_header(read_lines(file))) or not header.has_title:
        return []
    if format == "csv":
        return [f"The header is on line {header.line}. What is above it is skipped as a title."]
    if is_header(header.text):
        return [f"Each line is a prompt, but line {header.line} looks like a header. Add --format csv if so."]
    return []


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
