"""Reads JSON Lines, and JSON whose rows do not each have a line: an array, or indented objects."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from headrace.client.jobs.rows import Entry
from headrace.protocol.errors import InvalidRequestError

_CHUNK_CHARACTERS = 1 << 16
_SPACE = re.compile(r"[\s\ufeff]*")
_NOT_AN_OBJECT = "It is not a JSON object."
_TOO_DEEP = "It nests too deeply, or has too long a number."


def read_jsonl(lines: Iterator[str]) -> Iterator[Entry]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                fields = json.loads(line)
            except json.JSONDecodeError as error:
                yield Entry(number, f"It is not JSON: {error.msg} at column {error.pos + 1}.")
            except (ValueError, RecursionError):
                yield Entry(number, _TOO_DEEP)
            else:
                yield Entry(number, fields if isinstance(fields, dict) else _NOT_AN_OBJECT)


def read_json(file: TextIO) -> Iterator[Entry]:
    """A string is a prompt. Bad syntax refuses the file, since it hides where the next row begins."""
    for number, value in enumerate(_values(_Scanner(file)), 1):
        if isinstance(value, str):
            value = {"prompt": value}
        yield Entry(number, value if isinstance(value, dict) else _NOT_AN_OBJECT)


def _values(scanner: "_Scanner") -> Iterator[Any]:
    while scanner.peek():
        if not scanner.skip("["):
            yield scanner.value()
            continue
        while not scanner.skip("]"):
            yield scanner.value()
            if not scanner.skip(",") and scanner.peek() != "]":
                raise scanner.refusal("Expecting ',' or ']'")


class _Scanner:
    """Takes JSON values from a file one at a time, and holds little more than one."""

    def __init__(self, file: TextIO) -> None:
        file.seek(0)
        self._file, self._decoder = file, json.JSONDecoder()
        self._text, self._position = "", 0
        self._lines_dropped = 0

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            assert space
            self._position = space.end()
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def skip(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._position += 1
        return is_next

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if self._read_more():
                    continue
                self._position = error.pos
                raise self.refusal(error.msg.removesuffix(" at")) from None
            except (ValueError, RecursionError):
                raise self.refusal(_TOO_DEEP.removesuffix(".")) from None
            could_be_a_cut_number = end > len(self._text) - len("e-1")
            if not (could_be_a_cut_number and self._read_more()):
                self._position = end
                return value

    def refusal(self, cause: str) -> InvalidRequestError:
        line = self._lines_dropped + self._text.count("\n", 0, self._position) + 1
        near = self._text[self._position : self._position + 30]
        where = f"before {near!r}" if near else "at the end of the file"
        return InvalidRequestError(f"Line {line} is not JSON: {cause}, {where}.")

    def _read_more(self) -> bool:
        """At least doubles what is left, so that a long value is parsed only a few times."""
        if not (more := self._file.read(max(_CHUNK_CHARACTERS, len(self._text) - self._position))):
            return False
        self._lines_dropped += self._text.count("\n", 0, self._position)
        self._text, self._position = self._text[self._position :] + more, 0
        return True
