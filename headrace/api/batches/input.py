"""A batch's input. It is read as a job's is, off the event loop, and a bad line fails the whole batch."""

from collections.abc import AsyncIterator, Iterator
from typing import IO

from headrace.api.bodies import check_json_size
from headrace.api.tenants import tenant
from headrace.api.uploads import MAX_BODY_BYTES
from headrace.client.jobs.input import grouped
from headrace.client.jobs.json_input import read_jsonl
from headrace.client.jobs.rows import Row, as_text, explain_duplicate, make_rows, read_lines
from headrace.client.jobs.sending import read_call
from headrace.protocol.errors import InvalidRequestError, TooLargeError
from headrace.protocol.fields import MAX_KEY_LENGTH
from headrace.protocol.threads import FairThreads
from headrace.storage.records import Fault

_MOST_FAULTS = 100
_LONGEST_ID = 512
_LINES_PER_REQUEST = 8  # blank ones included
_PAGE_ROWS, _PAGE_CHARACTERS = 256, 256 << 10
_CODES = {"method": "invalid_method", "url": "mismatched_endpoint", "body": "missing_required_parameter"}
# One, since each thread that wants the GIL keeps the event loop waiting.
_reading = FairThreads(1, "batch-input")


class _UnreadableError(Exception):
    """Nothing after this fault is read."""

    def __init__(self, code: str, message: str, line: int | None = None) -> None:
        self.fault = Fault(code=code, message=message, line=line)


class BatchInput:
    """`validate` fills in `total` and `model`."""

    def __init__(self, file: IO[bytes], endpoint: str) -> None:
        self._file, self._endpoint = as_text(file), endpoint
        self.total = 0
        self.model: str | None = None

    async def validate(self, most_requests: int) -> list[Fault]:
        faults: list[Fault] = []
        lines_by_id: dict[str, int] = {}
        try:
            async for page in _pages(_rows(_limited(self._file, most_requests))):
                for row in page:
                    if row.number == most_requests:
                        message = f"A batch has {most_requests:,} requests at most."
                        raise _UnreadableError("request_limit_exceeded", message, row.line)
                    if fault := self._find_fault(row, lines_by_id):
                        faults.append(fault)
                    if len(faults) == _MOST_FAULTS:
                        return faults
                self.total += len(page)
        except _UnreadableError as error:
            return [*faults, error.fault]
        return faults if self.total else [Fault(code="empty_file", message="The file has no requests.")]

    def pages(self, done_rows: set[int]) -> AsyncIterator[list[Row]]:
        """The other rows of a valid file. Those that share a prefix come together."""
        return _pages(grouped(row for row in _rows(read_lines(self._file)) if row.number not in done_rows))

    def _find_fault(self, row: Row, lines_by_id: dict[str, int]) -> Fault | None:
        def fault(code: str, message: str, param: str | None = None) -> Fault:
            return Fault(code=code, message=message, param=param, line=row.line)

        if row.fault:
            return fault("invalid_json_line", f"Line {row.line}: {row.fault}")
        if not row.has_own_id:
            return fault("missing_required_parameter", f"Line {row.line} has no `custom_id`.", "custom_id")
        if type(row.id) not in (str, int) or len(row.id_text) > _LONGEST_ID:
            message = f"Line {row.line}: Its `custom_id` must be a string of up to {_LONGEST_ID} characters."
            return fault("invalid_custom_id", message, "custom_id")
        if (first_line := lines_by_id.setdefault(row.id_text, row.line)) != row.line:
            return fault("duplicate_custom_id", explain_duplicate(first_line, row), "custom_id")
        try:
            _, body = read_call(row, [self._endpoint])
        except InvalidRequestError as error:
            return fault(_CODES[error.param or ""], f"Line {row.line}: {error.message}", error.param)
        if self.model is None and isinstance(body.get("model"), str):
            self.model = body["model"][:MAX_KEY_LENGTH]
        return None


def _rows(lines: Iterator[str]) -> Iterator[Row]:
    return make_rows(read_jsonl(lines))


def _limited(file: IO[str], most_requests: int) -> Iterator[str]:
    """A line has the limits of a request's body, and is measured before it is parsed."""
    number = 0
    try:
        for number, line in enumerate(read_lines(file, MAX_BODY_BYTES + 2), 1):
            if number > _LINES_PER_REQUEST * most_requests:
                raise _UnreadableError("request_limit_exceeded", "The file has too many blank lines.", number)
            check_json_size(line.removesuffix("\n").encode(errors="surrogatepass"))
            yield line
    except TooLargeError as error:
        raise _UnreadableError(error.code, f"Line {number}: {error.message}", number) from None
    except InvalidRequestError as error:
        raise _UnreadableError("invalid_file", error.message) from None


async def _pages(rows: Iterator[Row]) -> AsyncIterator[list[Row]]:
    while page := await _reading.run(tenant.get(), _next_page, rows):
        yield page


def _next_page(rows: Iterator[Row]) -> list[Row]:
    page, size = [], 0
    for row in rows:
        page.append(row)
        size += row.size
        if len(page) == _PAGE_ROWS or size > _PAGE_CHARACTERS:
            break
    return page
