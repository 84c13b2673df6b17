"""The client for asyncio programs. The blocking one wraps it."""

import base64
import os
import struct
from collections.abc import Sequence
from functools import partial
from typing import Any, Self
from urllib.parse import urlencode

from headrace.client.admin import AsyncAdmin
from headrace.client.connection import Connection
from headrace.client.fan_out import AsyncFanOut, plan
from headrace.client.requests import Messages, Prompt, conversation, is_many
from headrace.client.stream import AsyncStream
from headrace.protocol.errors import InvalidRequestError
from headrace.protocol.events import Result

DEFAULT_ADDRESS = "http://127.0.0.1:8000"
_EMBED_S = 900


class AsyncClient:
    """The address is http://…, ray://… or "auto". Keyword arguments are the fields of `POST /v1/streams`.

    `api_key` and `namespace` default to HEADRACE_API_KEY and HEADRACE_NAMESPACE. With `redis_url`, events
    come straight from the cluster's Redis. A pickled client connects again, as in a Ray task.
    `admin` changes what the cluster serves, with `admin_key` or else HEADRACE_ADMIN_KEY.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        redis_url: str | None = None,
        namespace: str | None = None,
        admin_key: str | None = None,
    ) -> None:
        api_key = api_key or os.environ.get("HEADRACE_API_KEY")
        namespace = namespace or os.environ.get("HEADRACE_NAMESPACE") or "default"
        admin_key = admin_key or os.environ.get("HEADRACE_ADMIN_KEY")
        self.address = address
        self._options: dict[str, Any] = {
            "api_key": api_key,
            "redis_url": redis_url,
            "namespace": namespace,
            "admin_key": admin_key,
        }
        self._connection = Connection(address, api_key, redis_url, namespace, admin_key)
        self._transport = self._connection.transport
        self.admin = AsyncAdmin(self._transport)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._options), (self.address,)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._connection.close()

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
        if is_many(prompt) or fields.get("n") not in (None, 1):
            raise InvalidRequestError("This gives one stream. For several, use fan_out() or submit().")
        request = {"prompt": prompt, "messages": messages, **fields}
        return AsyncStream(self._transport, request, source=self._connection.events)

    def fan_out(
        self,
        prompt: Prompt | Sequence[Prompt] | None = None,
        *,
        messages: Messages | str | Sequence[Messages | str] | None = None,
        context: str | None = None,
        questions: Sequence[str] | None = None,
        n: int = 1,
        **fields: Any,
    ) -> AsyncFanOut:
        """`n` streams for each prompt, conversation, or question about the context."""
        return AsyncFanOut(self._connection, plan(prompt, messages, context, questions, n, fields))

    async def submit(
        self,
        prompt: Prompt | Sequence[Prompt] | None = None,
        *,
        messages: Messages | str | None = None,
        **fields: Any,
    ) -> list[str]:
        """The ids of `n` streams for each prompt. They run whether or not anyone reads them."""
        return await self._transport.submit({"prompt": prompt, "messages": messages, **fields})

    def attach(self, stream_id: str, after: int = -1) -> AsyncStream:
        """Reads a stream from its start, or from the event after the seq `after`."""
        return AsyncStream(self._transport, None, stream_id, after, self._connection.events)

    async def cancel(self, stream_id: str) -> None:
        await self._transport.cancel(stream_id)

    async def release(self, context_key: str) -> None:
        """Lets the key's cached blocks be evicted like any others."""
        await self._transport.release(context_key)

    async def cluster(self) -> dict[str, Any]:
        """The content of `GET /v1/cluster`."""
        return await self._transport.get("/v1/cluster")

    async def models(self) -> list[str]:
        """The names that `model=` takes: models, adapters, and the embedder and the reranker."""
        return [card["id"] for card in (await self._transport.get("/v1/models"))["data"]]

    async def embed(self, input: Prompt | Sequence[Prompt], **fields: Any) -> Any:
        """A vector for one text or list of ids, and a list of vectors for a list of those."""
        request = fields | {"input": input, "encoding_format": "base64"}
        data = (await self._transport.post("/v1/embeddings", request, _EMBED_S))["data"]
        packed = (base64.b64decode(each["embedding"]) for each in data)
        vectors = [list(struct.unpack(f"<{len(each) // 4}f", each)) for each in packed]
        return vectors if is_many(input) else vectors[0]

    async def rerank(self, query: str, documents: Sequence[str], **fields: Any) -> list[dict[str, Any]]:
        """Each document's `index`, `relevance_score` and `document`, the best first."""
        request = fields | {"query": query, "documents": documents}
        return list((await self._transport.post("/v1/rerank", request, _EMBED_S))["results"])

    async def tokenize(self, prompt: str | Sequence[str] | None = None, **fields: Any) -> Any:
        """The ids of a text, or of each of several. Or of `messages=`, or of the names `token_strs=`."""
        fields["messages"] = conversation(fields.get("messages"))
        return (await self._transport.post("/tokenize", {"prompt": prompt, **fields}))["tokens"]

    async def detokenize(self, tokens: Sequence[int] | Sequence[Sequence[int]], **fields: Any) -> Any:
        """The text of some ids, or of each list of them. With `return_token_strs`, their names."""
        reply = await self._transport.post("/detokenize", {"tokens": tokens, **fields})
        return reply.get("token_strs", reply["prompt"])

    async def apply_template(self, messages: Messages | Sequence[Messages] | str, **fields: Any) -> Any:
        """The prompt that a conversation becomes, or each of several."""
        request = {"messages": conversation(messages), **fields}
        return (await self._transport.post("/apply-template", request))["prompt"]

    async def tokenizer_info(self, model: str | None = None) -> dict[str, Any]:
        """The content of `GET /tokenizer_info`."""
        return await self._transport.get(
            "/tokenizer_info" + (f"?{urlencode({'model': model})}" if model else "")
        )
