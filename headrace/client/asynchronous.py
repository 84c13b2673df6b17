"""The client for asyncio programs. The blocking one wraps it."""

import asyncio
import base64
import os
import struct
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from headrace.client.http import HttpTransport
from headrace.protocol.errors import HeadraceError, InvalidRequestError, StreamError
from headrace.protocol.events import Event, Positions, Result, lost_event

DEFAULT_ADDRESS = "http://127.0.0.1:8000"
_CLOSE_S = 5
_EMBED_S = 900
Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class AsyncStream:
    """Iterates over pieces of text. A stream that ends with an error raises StreamError."""

    def __init__(
        self,
        transport: HttpTransport,
        request: dict[str, Any] | None = None,
        stream_id: str = "",
        after: int = -1,
    ) -> None:
        self._transport, self._request = transport, request
        self._submitting: asyncio.Task[None] | None = None
        self._result = Result(stream_id, seq=after)
        self._after, self._positions = after, Positions()
        self._events: Any = None
        self._pieces: list[str] = []

    @property
    def id(self) -> str:
        """Empty until the stream has been submitted."""
        return self._result.id

    @property
    def text(self) -> str:
        """The text so far."""
        return self._result.text

    def window(self, size: int) -> list[str]:
        """The last `size` pieces of that text."""
        return self._pieces[max(len(self._pieces) - size, 0) :]

    def __await__(self) -> Any:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._request is not None and not self.id:
            self._submitting = self._submitting or asyncio.create_task(self._submit(self._request))
            try:
                await asyncio.shield(self._submitting)
            except asyncio.CancelledError:  # or the stream would run on, under an id that nobody knows
                await self.aclose()
                raise
            except HeadraceError:
                self._submitting = None
                raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        while event := await self.next_event():
            if event["type"] in ("tokens", "end") and event.get("text"):
                return str(event["text"])
        self._raise_error()
        raise StopAsyncIteration

    async def next_event(self) -> Event | None:
        """None after the last event. An `error` event is returned, not raised."""
        await self
        if self._result.error:
            return None
        self._events = self._events or self._transport.events(self.id, self._result.seq)
        try:
            event: Event | None = await anext(self._events, None)
        except BaseException:
            self._events = None  # a caller that tries again, after a timeout say, goes on from here
            raise
        if not event and self._result.seq != self._after and not self._result.finish_reason:
            event = lost_event(self._result.seq + 1, self._result.index)
        if event:
            self._result.add(event := self._positions.checked(event))
            if event["type"] in ("tokens", "end") and event.get("text"):
                self._pieces.append(event["text"])
        return event

    async def events(self) -> AsyncIterator[Event]:
        while event := await self.next_event():
            yield event

    async def result(self) -> Result:
        """Reads the rest of the stream."""
        while await self.next_event():
            pass
        self._raise_error()
        return self._result

    async def cancel(self) -> None:
        """The stream then ends with the reason `cancelled`, unless it had ended already."""
        await self
        await self._transport.cancel(self.id)

    async def aclose(self) -> None:
        """Stops reading. Cancels an open stream, unless it was only attached to."""
        if self._submitting and self._result.state in ("queued", "running"):
            with suppress(HeadraceError, TimeoutError):
                async with asyncio.timeout(_CLOSE_S):
                    await self._submitting
                    await self._transport.cancel(self.id)
        if self._events is not None and not self._events.ag_running:  # another task may be reading
            await self._events.aclose()

    async def _submit(self, request: dict[str, Any]) -> None:
        (self._result.id,) = await self._transport.submit(request)

    def _raise_error(self) -> None:
        if error := self._result.error:
            raise StreamError(error["message"], code=error["code"])


class AsyncClient:
    """Keyword arguments are the fields of `POST /v1/streams`. `api_key` defaults to HEADRACE_API_KEY."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None) -> None:
        self.address = address
        self._transport = HttpTransport(address, api_key or os.environ.get("HEADRACE_API_KEY"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._transport.close()

    async def generate(self, prompt: Prompt, **fields: Any) -> Result:
        """Continues a raw prompt."""
        async with self.stream(prompt, **fields) as stream:
            return await stream.result()

    async def chat(self, messages: Messages | str, **fields: Any) -> Result:
        """Answers a conversation, or one user message."""
        async with self.stream(messages=messages, **fields) as stream:
            return await stream.result()

    def stream(
        self, prompt: Prompt | None = None, *, messages: Messages | str | None = None, **fields: Any
    ) -> AsyncStream:
        """One stream, submitted when it is first awaited, entered or read."""
        if _is_many(prompt) or fields.get("n") not in (None, 1):
            raise InvalidRequestError("This gives one stream. For several, use submit() and attach().")
        return AsyncStream(self._transport, _request(prompt, messages, fields))

    async def submit(
        self,
        prompt: Prompt | Sequence[Prompt] | None = None,
        *,
        messages: Messages | str | None = None,
        **fields: Any,
    ) -> list[str]:
        """The ids of `n` streams for each prompt. They run whether or not anyone reads them."""
        return await self._transport.submit(_request(prompt, messages, fields))

    def attach(self, stream_id: str, after: int = -1) -> AsyncStream:
        """Reads a stream from its start, or from the event after the seq `after`."""
        return AsyncStream(self._transport, stream_id=stream_id, after=after)

    async def cancel(self, stream_id: str) -> None:
        await self._transport.cancel(stream_id)

    async def release(self, context_key: str) -> None:
        """Lets the key's cached blocks be evicted like any others."""
        await self._transport.release(context_key)

    async def cluster(self) -> dict[str, Any]:
        """The content of `GET /v1/cluster`."""
        return await self._transport.get("/v1/cluster")

    async def embed(self, input: Prompt | Sequence[Prompt], **fields: Any) -> Any:
        """A vector for one text or list of ids, and a list of vectors for a list of those."""
        request = fields | {"input": input, "encoding_format": "base64"}
        data = (await self._transport.post("/v1/embeddings", request, _EMBED_S))["data"]
        packed = (base64.b64decode(each["embedding"]) for each in data)
        vectors = [list(struct.unpack(f"<{len(each) // 4}f", each)) for each in packed]
        return vectors if _is_many(input) else vectors[0]

    async def tokenize(self, prompt: str | Sequence[str] | None = None, **fields: Any) -> Any:
        """The ids of a text, or of each of several. Or of `messages=`, or of the names `token_strs=`."""
        fields["messages"] = _conversation(fields.get("messages"))
        return (await self._transport.post("/tokenize", {"prompt": prompt, **fields}))["tokens"]

    async def detokenize(self, tokens: Sequence[int] | Sequence[Sequence[int]], **fields: Any) -> Any:
        """The text of some ids, or of each list of them. With `return_token_strs`, their names."""
        reply = await self._transport.post("/detokenize", {"tokens": tokens, **fields})
        return reply.get("token_strs", reply["prompt"])

    async def apply_template(self, messages: Messages | Sequence[Messages] | str, **fields: Any) -> Any:
        """The prompt that a conversation becomes, or each of several."""
        request = {"messages": _conversation(messages), **fields}
        return (await self._transport.post("/apply-template", request))["prompt"]

    async def tokenizer_info(self) -> dict[str, Any]:
        """The content of `GET /tokenizer_info`."""
        return await self._transport.get("/tokenizer_info")


def _request(prompt: Any, messages: Messages | str | None, fields: dict[str, Any]) -> dict[str, Any]:
    return {"prompt": prompt, "messages": _conversation(messages), **fields}


def _conversation(messages: Any) -> Any:
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages


def _is_many(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and not all(isinstance(item, int) for item in prompt)
