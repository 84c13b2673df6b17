"""A job's output as a table: CSV, TSV or Parquet.

Parquet cannot be appended to, and a table's columns are known only at the end. So records go to a journal in
JSON Lines beside it. The table is written from the journal, and only then is the journal removed.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from headrace.client.jobs import csv_output, files, parquet
from headrace.client.jobs.input import Input
from headrace.client.jobs.output import Answers, Output, check_path
from headrace.client.jobs.records import VERSION, mark_of, usage_of
from headrace.client.jobs.rows import Json
from headrace.client.jobs.values import as_json
from headrace.protocol.errors import InvalidRequestError

logger = logging.getLogger(__name__)

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_WORKBOOKS = (".xlsx", ".xls", ".ods")
_COUNTS = ("prompt_tokens", "completion_tokens", "cached_tokens")
_ANSWER_COLUMNS = ("text", "finish_reason", "error", "error_code", *_COUNTS, "seed")


def is_table(path: Path, input: Input) -> bool:
    """By the suffix. The first release wrote JSON Lines under any name, and such a file stays as it is."""
    suffix = path.suffix.lower()
    if suffix not in (".parquet", *_SEPARATORS, *_WORKBOOKS):
        return False
    check_path(path, input)
    if path.exists():
        with path.open("rb") as file:
            if file.read(1024).lstrip().startswith(b"{"):
                logger.warning("%s holds JSON Lines, so it is not written as a table.", path)
                return False
    if suffix in _WORKBOOKS:
        raise InvalidRequestError(f"A job cannot write {suffix}. Name the output .csv, .parquet or .jsonl.")
    return True


class TableOutput:
    """`is_done` has a byte for each input row."""

    def __init__(self, path: Path, input: Input, stack: ExitStack) -> None:
        self._path, self._input = path, input
        self._separator = _SEPARATORS.get(path.suffix.lower())  # None for Parquet
        self._journal_path = path.with_name(f"{path.name}.partial.jsonl")
        journal_files = stack.enter_context(ExitStack())  # which stay open until after `_close`
        self._journal = Output(self._journal_path, input, journal_files, checks_ids=False)
        self.is_done = self._journal.is_done
        # Whether the journal has what the table lacks. An input without rows still gets its table.
        self._is_stale = self._journal_path.stat().st_size > 0 or not (self.is_done or path.exists())
        self._is_loaded = False
        self._writing = threading.Lock()  # after Ctrl-C, the client's thread may still be in `finish`
        stack.callback(self._close)
        files.temporary_path(path).unlink(missing_ok=True)
        self._load_table()
        input.check_ids(self.is_done)
        self._is_loaded = True

    def drop_failures(self) -> None:
        self._journal.drop_failures()

    def write(self, row: int, record: Json) -> None:
        self._journal.write(row, record)
        self._is_stale = True

    def finish(self) -> None:
        """Writes the table, if it lacks anything."""
        with self._writing:
            if not self._is_stale:
                return
            try:
                self._write_table()
            except OSError as error:
                raise InvalidRequestError(
                    f"Cannot write {self._path}: {error.strerror or error}. "
                    f"The finished rows are in {self._journal_path}. Run the job again to go on."
                ) from None
            self._is_stale = False

    def _close(self) -> None:
        if self._is_loaded:
            self.finish()
        if not self._is_stale:
            self._journal_path.unlink(missing_ok=True)

    def _load_table(self) -> None:
        """Checks an earlier run's table, and then copies its answers to the journal."""
        answers = Answers(self._path, self._input, "Row")
        for number, cells in enumerate(self._read_table(), 1):
            if not (mark := mark_of(cells)):
                raise answers.refusal(number, "is not a record of a job")
            answers.add(number, mark)
        answers.end()

        self._journal.drop_rows(answers.is_done)  # the table may have been edited since they were copied
        for cells in self._read_table():
            if (mark := mark_of(cells)) and not mark.has_failed and not self.is_done[mark.row]:
                self._journal.write(
                    mark.row, _mark_columns(mark.row, mark.digest) | as_json(_unmarked(cells))
                )

    def _read_table(self) -> Iterator[Json]:
        if not self._path.exists() or not self._path.stat().st_size:
            return
        with self._path.open("rb") as file:
            try:
                yield from csv_output.read_rows(file) if self._separator else parquet.read_rows(file)
            except InvalidRequestError as error:
                raise InvalidRequestError(
                    f"{self._path} is not the output of a job. {error.message} "
                    "Choose another output, or delete it."
                ) from None

    def _write_table(self) -> None:
        extras = self._input.keys.output_names
        names = dict.fromkeys(["row", self._id_column, *extras.values(), *_ANSWER_COLUMNS])
        for cells in self._rows():
            names |= dict.fromkeys(cells)
        columns = [name for name in names if name not in ("v", "digest")] + ["v", "digest"]

        with files.replacing(self._path) as file:
            if self._separator:
                csv_output.write_rows(file, columns, self._rows(), self._separator)
                return
            types = dict.fromkeys(_COUNTS, "int64")
            if self._input.format == "parquet":
                given = parquet.column_types(self._input.bytes)
                types |= {extras[name]: given[name] for name in given if name in extras}
            parquet.write_rows(file, columns, self._rows, types)

    @property
    def _id_column(self) -> str:
        return "custom_id" if self._input.is_openai_batch else "id"

    def _rows(self) -> Iterator[Json]:
        """In the input's order. Ids and extra keys are the input's, whatever became of them in a table."""
        for row, record in zip(self._input.rows(), self._journal.in_input_order(), strict=True):
            if record:
                yield (
                    _flatten(record)
                    | row.extras
                    | {self._id_column: row.id}
                    | _mark_columns(row.number, row.digest)
                )


def _mark_columns(row: int, digest: int) -> Json:
    """Without 0x, a spreadsheet would take some digests for numbers, and round them."""
    return {"v": VERSION, "row": row, "digest": f"0x{digest:016x}"}


def _unmarked(cells: Json) -> Json:
    return {name: value for name, value in cells.items() if name not in ("v", "row", "digest")}


def _flatten(record: Json) -> Json:
    """A record as a table's cells."""
    if record.get("digest", "").startswith("0x"):  # it came from a table
        return record
    cells = record | usage_of(record)
    cells.pop("usage", None)
    if error := record.get("error"):
        cells |= {"error": error["message"], "error_code": error["code"]}
    if "v" not in record:  # OpenAI's form
        del cells["id"]
        if record["response"] and (choices := record["response"]["body"].get("choices")):
            cells["text"] = (
                choices[0]["message"]["content"] if "message" in choices[0] else choices[0]["text"]
            )
            cells["finish_reason"] = choices[0]["finish_reason"]
    return cells
