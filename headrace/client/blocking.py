"""The client for programs without an event loop. Any thread may use it."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Iterator, Sequence
from functools import cache
from typing import Any, Self, TypeVar

from headrace.client.asynchronous import DEFAULT_ADDRESS, AsyncClient, AsyncStream, Messages, Prompt
from headrace.protocol.events import Event, Result

T = TypeVar("T")
_starting = threading.Lock()


@cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for each process, since a fork inherits no thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="headrace-client", daemon=True).start()
    return loop


def _wait(coroutine: Coroutine[Any, Any, T]) -> T:
    with _starting:
        loop = _loop(os.getpid())
    finished = threading.Event()

    async def run() -> T:
        try:
            return await coroutine
        finally:
            finished.set()

    future = asyncio.run_coroutine_threadsafe(run(), loop)
    try:
        return future.result()
    finally:
        if future.cancel():  # after Ctrl-C: let the coroutine cancel its stream
            finished.wait(5)


class Stream:
    """Iterates over pieces of text. See `AsyncStream`."""

    def __init__(self, stream: AsyncStream) -> None:
        self._stream = _wait(stream.__aenter__())

    @property
    def id(self) -> str:
        return self._stream.id

    @property
    def text(self) -> str:
        return self._stream.text

    def window(self, size: int) -> list[str]:
        return self._stream.window(size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            return _wait(self._stream.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def events(self) -> Iterator[Event]:
        while event := _wait(self._stream.next_event()):
            yield event

    def result(self) -> Result:
        return _wait(self._stream.result())

    def cancel(self) -> None:
        _wait(self._stream.cancel())

    def close(self) -> None:
        _wait(self._stream.aclose())


class Client:
    """The methods of `AsyncClient`, blocking."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None) -> None:
        self.address = address
        self._client = AsyncClient(address, api_key=api_key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        _wait(self._client.aclose())

    def generate(self, prompt: Prompt, **fields: Any) -> Result:
        return _wait(self._client.generate(prompt, **fields))

    def chat(self, messages: Messages | str, **fields: Any) -> Result:
        return _wait(self._client.chat(messages, **fields))

    def stream(
        self, prompt: Prompt | None = None, *, messages: Messages | str | None = None, **fields: Any
    ) -> Stream:
        return Stream(self._client.stream(prompt, messages=messages, **fields))

    def submit(
        self,
        prompt: Prompt | Sequence[Prompt] | None = None,
        *,
        messages: Messages | str | None = None,
        **fields: Any,
    ) -> list[str]:
        return _wait(self._client.submit(prompt, messages=messages, **fields))

    def attach(self, stream_id: str, after: int = -1) -> Stream:
        return Stream(self._client.attach(stream_id, after))

    def cancel(self, stream_id: str) -> None:
        _wait(self._client.cancel(stream_id))

    def release(self, context_key: str) -> None:
        _wait(self._client.release(context_key))

    def cluster(self) -> dict[str, Any]:
        return _wait(self._client.cluster())

    def embed(self, input: Prompt | Sequence[Prompt], **fields: Any) -> Any:
        return _wait(self._client.embed(input, **fields))

    def tokenize(self, prompt: str | Sequence[str] | None = None, **fields: Any) -> Any:
        return _wait(self._client.tokenize(prompt, **fields))

    def detokenize(self, tokens: Sequence[int] | Sequence[Sequence[int]], **fields: Any) -> Any:
        return _wait(self._client.detokenize(tokens, **fields))

    def apply_template(self, messages: Messages | Sequence[Messages] | str, **fields: Any) -> Any:
        return _wait(self._client.apply_template(messages, **fields))

    def tokenizer_info(self) -> dict[str, Any]:
        return _wait(self._client.tokenizer_info())
