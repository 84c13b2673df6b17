"""Writes a job's output as CSV, and reads that back for a rerun."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from headrace.client.jobs.csv_input import distinct_names
from headrace.client.jobs.rows import Json
from headrace.client.jobs.values import as_string, is_missing
from headrace.protocol.errors import InvalidRequestError

# With any apostrophes in front, so that taking one away always gives the text back.
_FORMULA = re.compile(r"'*\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?\s*")
_MAX_CELL_CHARACTERS = 2**31 - 1


def write_rows(file: IO[bytes], columns: list[str], rows: Iterable[Json], separator: str) -> None:
    """Begins with a byte-order mark, without which Excel does not read UTF-8."""
    writer = csv.writer(codecs.getwriter("utf-8-sig")(file), delimiter=separator)
    writer.writerow(map(_escape, columns))
    writer.writerows([_escape(row.get(name)) for name in columns] for row in rows)


def read_rows(file: IO[bytes]) -> Iterator[Json]:
    """Without the empty cells. A spreadsheet may have saved the file again, with another separator."""
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    with io.TextIOWrapper(file, "utf-8-sig", newline="") as text:
        try:
            separator = max(",;\t", key=text.readline().count)
            text.seek(0)
            reader = csv.reader(text, delimiter=separator, strict=True)
            columns = distinct_names([_unescape(name) for name in next(reader, [])])
            if not {"v", "row", "digest"} <= set(columns):
                raise InvalidRequestError("It lacks the columns `v`, `row` and `digest`.")
            for cells in filter(any, reader):
                yield {name: _unescape(cell) for name, cell in zip(columns, cells, strict=False) if cell}
        except (csv.Error, UnicodeDecodeError) as error:
            raise InvalidRequestError(f"It cannot be read as CSV in UTF-8: {error}.") from None


def _escape(value: Any) -> str:
    """An apostrophe in front keeps a spreadsheet from running the text as a formula."""
    if is_missing(value):
        return ""
    text = repr(value) if isinstance(value, float) else as_string(value)  # JSON has no infinity
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _unescape(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
