"""A job's output in JSON Lines, which is also all that a rerun needs to know."""

import json
from array import array
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from headrace.client.jobs import files
from headrace.client.jobs.input import Input
from headrace.client.jobs.records import OPENINGS, VERSION, Mark, read_mark
from headrace.client.jobs.rows import Json
from headrace.protocol.errors import InvalidRequestError


def encode_line(text: str) -> bytes:
    """Escapes the characters that JSON allows raw, but that some readers take for line ends."""
    for character in "\x85\u2028\u2029":
        text = text.replace(character, f"\\u{ord(character):04x}")
    return text.encode() + b"\n"


def check_path(path: Path, input: Input) -> None:
    if input.is_file(path) or str(path) == "-" or (path.exists() and not path.is_file()):
        raise InvalidRequestError(f"The output must be an ordinary file of its own, and {path} is not.")


class Answers:
    """Checks an earlier output's records against the input. `is_done` has a byte for each input row."""

    def __init__(self, path: Path, input: Input, unit: str) -> None:
        self._path, self._input, self._unit = path, input, unit
        self.is_done = bytearray(len(input.digests))
        self.has_match = False
        self._corrected = 0

    def add(self, number: int, mark: Mark) -> None:
        digests = self._input.digests
        if mark.version != VERSION:
            raise self.refusal(number, f"has the format version {mark.version}, not {VERSION}")
        if not (0 <= mark.row < len(digests) and digests[mark.row] == mark.digest):
            if not mark.has_failed:
                raise self.refusal(number, f"answers another input than {self._input.name}")
            self._corrected = number
        elif self.is_done[mark.row]:
            raise self.refusal(number, "answers a row for the second time")
        else:
            self.has_match, self.is_done[mark.row] = True, not mark.has_failed

    def end(self) -> None:
        """A row that failed may have been corrected since, as long as any other shows whose output it is."""
        if self._corrected and not self.has_match:
            cause = f"failed for another input than {self._input.name} is now, and no row has an answer"
            raise self.refusal(self._corrected, cause)

    def refusal(self, number: int, cause: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"{self._unit} {number} of {self._path} {cause}. Choose another output, or delete it."
        )


class Output:
    """One record for each line, appended as its row finishes. `is_done` has a byte for each input row."""

    def __init__(self, path: Path, input: Input, stack: ExitStack, checks_ids: bool = True) -> None:
        check_path(path, input)
        is_new = not path.exists()
        if checks_ids and is_new:
            input.check_ids(bytearray(len(input.digests)))  # before it leaves a file behind
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._stack = path, stack
        self._file = self._locked(path)
        self._is_clean = True  # of failed rows and of a torn line
        self.is_done = self._check(input)
        if checks_ids and not is_new:
            input.check_ids(self.is_done)
        files.temporary_path(path).unlink(missing_ok=True)

    def drop_failures(self) -> None:
        """Drops a torn last line and the failed rows, which run again. A kill meanwhile loses nothing."""
        if not self._is_clean:
            self._keep_only_done_rows()

    def drop_rows(self, is_dropped: bytearray) -> None:
        """Drops these rows' records, and the failures."""
        rows = [row for row, flag in enumerate(is_dropped) if flag and self.is_done[row]]
        for row in rows:
            self.is_done[row] = False
        if rows or not self._is_clean:
            self._keep_only_done_rows()

    def write(self, row: int, record: Json) -> None:
        files.append(self._file, encode_line(json.dumps(record, ensure_ascii=False)))
        self.is_done[row] = record.get("error") is None
        self._is_clean &= bool(self.is_done[row])

    def finish(self) -> None:
        """Nothing is left to do: each record is in the file already."""

    def in_input_order(self) -> Iterator[Json | None]:
        """Each row's record, or None if it has none."""
        offsets = array("q", [-1]) * len(self.is_done)
        for _, line, mark in self._lines():
            if mark:
                offsets[mark.row] = self._file.tell() - len(line)
        for offset in offsets:
            if offset < 0:
                yield None
            else:
                self._file.seek(offset)
                yield json.loads(self._file.readline())

    def _keep_only_done_rows(self) -> None:
        with files.replacing(self._path) as copy:
            for _, line, mark in self._lines():
                if mark and not mark.has_failed and self.is_done[mark.row]:
                    copy.write(line.rstrip() + b"\n")
            replacement = self._locked(Path(copy.name))
        self._file, self._is_clean = replacement, True

    def _locked(self, path: Path) -> IO[bytes]:
        file = self._stack.enter_context(path.open("a+b"))
        if not files.lock(file, path):
            raise InvalidRequestError(f"Another job is writing {self._path}.")
        return file

    def _lines(self) -> Iterator[tuple[int, bytes, Mark | None]]:
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if line.strip():
                yield number, line, read_mark(line)

    def _check(self, input: Input) -> bytearray:
        """Only the last line may be torn."""
        answers = Answers(self._path, input, "Line")
        torn = 0
        for number, line, mark in self._lines():
            could_be_ours = answers.has_match or opens_a_record(line)
            if torn or (mark is None and not could_be_ours):
                raise answers.refusal(torn or number, "is not a record of a job")
            self._is_clean &= bool(mark and not mark.has_failed and line.endswith(b"\n"))
            if mark is None:
                torn = number
            else:
                answers.add(number, mark)
        answers.end()
        return answers.is_done


def opens_a_record(line: bytes) -> bool:
    return any(line.startswith(opening) or opening.startswith(line) for opening in OPENINGS)
