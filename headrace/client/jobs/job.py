"""Answers every row of a file, and can be killed and run again at any moment."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from headrace.client.asynchronous import AsyncClient
from headrace.client.blocking import Client
from headrace.client.jobs.input import Input, grouped
from headrace.client.jobs.output import Output
from headrace.client.jobs.records import usage_of
from headrace.client.jobs.rows import Json, Row
from headrace.client.jobs.sending import Sender
from headrace.client.jobs.table_output import TableOutput, is_table
from headrace.client.jobs.values import with_whole_numbers
from headrace.client.loop import wait
from headrace.protocol.errors import InvalidRequestError, QueueFullError, UnavailableError

_CAPACITY_POLL_S = 5  # since replicas come and go


@dataclass(slots=True)
class JobProgress:
    """`done` includes `failed`, and the rows `kept` from an earlier run. The rest is of this run alone."""

    rows: int
    kept: int
    done: int
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0

    @property
    def tokens_per_s(self) -> float:
        return self.completion_tokens / self.seconds if self.seconds else 0.0

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / max(self.prompt_tokens, 1)

    def __str__(self) -> str:
        return (
            f"{self.rows:,} rows: {self.done - self.kept - self.failed:,} answered, {self.kept:,} kept, "
            f"{self.failed:,} failed. {self.completion_tokens:,} tokens in {self.seconds:.1f} s "
            f"({self.tokens_per_s:,.0f}/s), and {self.hit_rate:.0%} of the prompts cached."
        )


class Job:
    """Checks the input (a path, or "-") and any earlier output, and locks that until it is closed.

    The keys or columns in `keep` are copied to the output and not sent, whatever their names.
    """

    def __init__(
        self, input: str | Path, output: str | Path, format: str | None = None, *, keep: Collection[str] = ()
    ) -> None:
        self._path = path = Path(output)
        with _naming_files(path), ExitStack() as stack:
            with _naming_files(input):
                self._input = Input(input, format, stack, [keep] if isinstance(keep, str) else keep)
            kind = TableOutput if is_table(path, self._input) else Output
            self._output: Output | TableOutput = kind(path, self._input, stack)
            self._output.drop_failures()
            self._files = stack.pop_all()
        self.progress = self._count_kept()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with _naming_files(self._path):
            self._files.close()

    def run(self, client: Client, defaults: Mapping[str, Any] | None = None, **options: Any) -> JobProgress:
        """`arun`, blocking."""
        return wait(self.arun(client._client, defaults, **options))

    async def arun(
        self,
        client: AsyncClient,
        defaults: Mapping[str, Any] | None = None,
        *,
        chat: bool = False,
        system: str | None = None,
        concurrency: int | None = None,
        on_progress: Callable[[JobProgress], None] = lambda progress: None,
    ) -> JobProgress:
        """`defaults` are request fields. With `chat` or `system`, a row's `prompt` is a user message."""
        if concurrency is not None and concurrency < 1:
            raise InvalidRequestError("The concurrency is at least 1.", "concurrency")
        patience = client._connection.transport.patience()
        sender = Sender(
            client._connection, patience, _checked(defaults), bool(self._input.is_openai_batch), chat, system
        )
        model = (defaults or {}).get("model")
        capacity = _capacity(await patience.call(client.cluster), model)
        began = polled = time.monotonic()
        self.progress = self._count_kept()
        running: set[asyncio.Task[None]] = set()

        async def answer(row: Row) -> None:
            self._output.write(row.number, record := await sender.answer(row))
            self._count(record, time.monotonic() - began)
            on_progress(self.progress)

        async def wait_until_at_most(count: int) -> None:
            while len(running) > count:
                for task in (await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))[0]:
                    running.remove(task)
                    task.result()

        try:
            with _naming_files(self._path):
                self._output.drop_failures()
                for row in grouped(
                    each for each in self._input.rows() if not self._output.is_done[each.number]
                ):
                    if time.monotonic() > polled + _CAPACITY_POLL_S:
                        with suppress(QueueFullError, UnavailableError):
                            capacity = _capacity(await client.cluster(), model)
                        polled = time.monotonic()
                    await wait_until_at_most((concurrency or capacity or 1) - 1)
                    running.add(asyncio.create_task(answer(row)))
                await wait_until_at_most(0)
                self._output.finish()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
        return self.progress

    def _count_kept(self) -> JobProgress:
        kept = self._output.is_done.count(1)
        return JobProgress(len(self._output.is_done), kept, kept)

    def _count(self, record: Json, seconds: float) -> None:
        progress = self.progress
        usage = usage_of(record)
        progress.done, progress.seconds = progress.done + 1, seconds
        progress.failed += record.get("error") is not None
        progress.prompt_tokens += usage.get("prompt_tokens", 0)
        progress.completion_tokens += usage.get("completion_tokens", 0)
        progress.cached_tokens += usage.get("cached_tokens", 0)


def _capacity(cluster: Json, model: str | None) -> int:
    """The streams that run at once: of the job's model, or else of all, since its rows may name any."""
    named = [each for each in cluster.get("models", ()) if model in (each["name"], *each["adapters"])]
    return int((named[0] if named else cluster["router"])["places"])


def _checked(defaults: Mapping[str, Any] | None) -> Json:
    """Refuses a bad default once, where it would otherwise fail every row."""
    from pydantic import ValidationError

    from headrace.protocol.fields import explain
    from headrace.protocol.requests import StreamRequest

    fields = with_whole_numbers(
        {name: value for name, value in (defaults or {}).items() if value is not None}
    )
    try:
        StreamRequest.model_validate({"messages": [{"role": "user", "content": ""}]} | fields)
    except ValidationError as error:
        raise InvalidRequestError(*explain(error, "Every request")) from None
    return fields


@contextmanager
def _naming_files(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidRequestError(f"Cannot use {error.filename or path}: {error.strerror}.") from None
