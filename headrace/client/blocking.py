"""The client for programs without an event loop. Any thread may use it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Self

from headrace.client.admin import Admin
from headrace.client.asynchronous import DEFAULT_ADDRESS, AsyncClient
from headrace.client.fan_out import AsyncFanOut
from headrace.client.loop import iterate, wait
from headrace.client.requests import Messages, Prompt
from headrace.client.stream import AsyncStream
from headrace.protocol.events import Event, Result


class Stream:
    """Iterates over pieces of text. See `AsyncStream`."""

    def __init__(self, stream: AsyncStream) -> None:
        self._stream = wait(stream.__aenter__())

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
            return wait(self._stream.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def events(self) -> Iterator[Event]:
        while event := wait(self._stream.next_event()):
            yield event

    def result(self) -> Result:
        return wait(self._stream.result())

    def cancel(self) -> None:
        wait(self._stream.cancel())

    def close(self) -> None:
        wait(self._stream.aclose())


class FanOut:
    """A sequence of streams. See `AsyncFanOut`."""

    def __init__(self, fan_out: AsyncFanOut) -> None:
        self._fan_out = wait(fan_out.__aenter__())

    def __len__(self) -> int:
        return len(self._fan_out)

    def __getitem__(self, index: int) -> Stream:
        return Stream(self._fan_out[index])

    def __iter__(self) -> Iterator[Stream]:
        return map(Stream, self._fan_out)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def events(self) -> Iterator[Event]:
        return iterate(self._fan_out.events())

    def merged(self) -> Iterator[tuple[int, str]]:
        return iterate(self._fan_out.merged())

    def as_completed(self) -> Iterator[Result]:
        return iterate(self._fan_out.as_completed())

    def results(self) -> list[Result]:
        return wait(self._fan_out.results())

    def first(self, count: int = 1) -> list[Result]:
        return wait(self._fan_out.first(count))

    def cancel(self, index: int | None = None) -> None:
        wait(self._fan_out.cancel(index))

    def close(self) -> None:
        wait(self._fan_out.aclose())


class Client:
    """The methods of `AsyncClient`, blocking."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        redis_url: str | None = None,
        namespace: str | None = None,
        admin_key: str | None = None,
    ) -> None:
        self.address = address
        self._client = AsyncClient(
            address, api_key=api_key, redis_url=redis_url, namespace=namespace, admin_key=admin_key
        )
        self.admin = Admin(self._client.admin)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._client._options), (self.address,)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        wait(self._client.aclose())

    def generate(self, prompt: Prompt, **fields: Any) -> Result:
        return wait(self._client.generate(prompt, **fields))

    def chat(self, messages: Messages | str, **fields: Any) -> Result:
        return wait(self._client.chat(messages, **fields))

    def stream(
        self, prompt: Prompt | None = None, *, messages: Messages | str | None = None, **fields: Any
    ) -> Stream:
        return Stream(self._client.stream(prompt, messages=messages, **fields))

    def fan_out(
        self,
        prompt: Prompt | Sequence[Prompt] | None = None,
        *,
        messages: Messages | str | Sequence[Messages | str] | None = None,
        context: str | None = None,
        questions: Sequence[str] | None = None,
        n: int = 1,
        **fields: Any,
    ) -> FanOut:
        sources: dict[str, Any] = {"messages": messages, "context": context, "questions": questions}
        return FanOut(self._client.fan_out(prompt, **sources, n=n, **fields))

    def submit(
        self,
        prompt: Prompt | Sequence[Prompt] | None = None,
        *,
        messages: Messages | str | None = None,
        **fields: Any,
    ) -> list[str]:
        return wait(self._client.submit(prompt, messages=messages, **fields))

    def attach(self, stream_id: str, after: int = -1) -> Stream:
        return Stream(self._client.attach(stream_id, after))

    def cancel(self, stream_id: str) -> None:
        wait(self._client.cancel(stream_id))

    def release(self, context_key: str) -> None:
        wait(self._client.release(context_key))

    def cluster(self) -> dict[str, Any]:
        return wait(self._client.cluster())

    def models(self) -> list[str]:
        return wait(self._client.models())

    def embed(self, input: Prompt | Sequence[Prompt], **fields: Any) -> Any:
        return wait(self._client.embed(input, **fields))

    def rerank(self, query: str, documents: Sequence[str], **fields: Any) -> list[dict[str, Any]]:
        return wait(self._client.rerank(query, documents, **fields))

    def tokenize(self, prompt: str | Sequence[str] | None = None, **fields: Any) -> Any:
        return wait(self._client.tokenize(prompt, **fields))

    def detokenize(self, tokens: Sequence[int] | Sequence[Sequence[int]], **fields: Any) -> Any:
        return wait(self._client.detokenize(tokens, **fields))

    def apply_template(self, messages: Messages | Sequence[Messages] | str, **fields: Any) -> Any:
        return wait(self._client.apply_template(messages, **fields))

    def tokenizer_info(self, model: str | None = None) -> dict[str, Any]:
        return wait(self._client.tokenizer_info(model))
