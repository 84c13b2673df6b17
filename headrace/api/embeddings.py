"""Embeddings, from the embedder or else from the served model."""

import asyncio
import base64
import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from headrace.api.admission import placing
from headrace.api.encoding import Encode, check_finite, check_input, cut_length, naming
from headrace.api.gateway import Gateway
from headrace.api.offload import offload
from headrace.api.prompts import check_text_size
from headrace.api.tenants import new_stream_id
from headrace.models.files import fetch_model
from headrace.models.modules import read_text_config
from headrace.models.pooling import Pooling, read_pooling
from headrace.protocol.cluster import ModelInfo, make_tickets
from headrace.protocol.encoder_input import EncoderInput
from headrace.protocol.errors import InvalidRequestError, NotFoundError, StartupError, StreamError
from headrace.protocol.fields import listed
from headrace.protocol.queries import EmbeddingRequest
from headrace.protocol.spec import StreamSpec
from headrace.text.embedding_inputs import EmbeddingInputs
from headrace.text.framing import encoder_tokenizer

_GROUP = 32  # inputs of one request that are streams at a time


class Embeddings:
    """`embed` calls the embedder, if there is one."""

    def __init__(self, gateway: Gateway, embed: Encode | None) -> None:
        settings = gateway.settings
        self._gateway, self._embed = gateway, embed
        self.name = settings.embedding_model_name or settings.model_name
        source = settings.embedding_model
        folder = self._folder = fetch_model(source, weights=False) if source else gateway.folder
        self.tokenizer = encoder_tokenizer(folder) if embed else gateway.tokenizer
        self._inputs = EmbeddingInputs(folder, self.tokenizer)
        self._vocab_size = min(read_text_config(folder).get("vocab_size") or 2**31, self.tokenizer.num_ids)

    @cached_property
    def _pooling(self) -> Pooling:
        try:
            pooling = read_pooling(self._folder)
        except StartupError as error:  # a served model that cannot embed still generates
            raise InvalidRequestError(error.message) from None
        if not (self._embed or pooling.fits_the_engine):
            raise InvalidRequestError(
                f"{self.name} has modules that run only under --embedding-model.", "model"
            )
        return pooling

    @property
    def max_tokens(self) -> int:
        return self._pooling.max_tokens

    async def answer(self, request: EmbeddingRequest, size: int) -> dict[str, Any]:
        """`size` is the request's, in bytes."""
        if request.model not in (None, "", self.name, self._gateway.settings.model_name):
            message = f"This cluster embeds with {self.name!r}, not {str(request.model)[:200]!r}."
            raise NotFoundError(message, "model", "model_not_found")
        _check_dimensions(request, self._pooling.size)
        if self._embed:
            inputs = await offload(size, _encode_all, request, self._pooling.max_tokens, self._for_embedder)
            vectors = await self._embed(inputs)
        else:
            model = await self._gateway.model()
            limit = self._gateway.admission.prompts.limit(model)
            inputs = await offload(size, _encode_all, request, limit, partial(self._for_replica, model))
            groups = [inputs[first : first + _GROUP] for first in range(0, len(inputs), _GROUP)]
            vectors = np.concatenate([await self._on_replicas(group, request, model) for group in groups])
        _check_dimensions(request, vectors.shape[1])
        check_finite(vectors)

        vectors = vectors[:, : request.dimensions or self._pooling.default_size]
        if request.normalize is not False:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        as_base64, count = request.encoding_format == "base64", sum(map(len, inputs))
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": base64.b64encode(each.astype("<f4").tobytes()).decode()
                if as_base64
                else each.tolist(),
            }
            for index, each in enumerate(vectors)
        ]
        usage = {"prompt_tokens": count, "total_tokens": count}
        return {"object": "list", "data": data, "model": self.name, "usage": usage}

    def _for_embedder(self, text: str | list[int], most: int | None) -> EncoderInput:
        if isinstance(text, str):
            check_text_size(text, "input", self._pooling.max_tokens)
        encoded = self._inputs.encode(text, most)
        check_input(encoded, "input", self._pooling.max_tokens, self._vocab_size)
        return encoded

    def _for_replica(self, model: ModelInfo, text: str | list[int], most: int | None) -> EncoderInput:
        prompts = self._gateway.admission.prompts
        if isinstance(text, str):
            prompts.check_text(text, "input", model, may_overflow=most is not None)
        ids = self._inputs.encode(text, most).ids
        if isinstance(text, str) and ids[:1] == [self.tokenizer.bos_id]:
            ids = self.tokenizer.with_bos(ids)  # only one, as in a prompt
        prompts.check(ids, "input", model)
        return EncoderInput(ids)

    async def _on_replicas(
        self, inputs: list[EncoderInput], request: EmbeddingRequest, model: ModelInfo
    ) -> Any:
        specs = [
            StreamSpec(
                id=new_stream_id(),
                index=index,
                fingerprint=model.fingerprint,
                short_context=model.short_context,
                created=time.time(),
                prompt_ids=each.ids,
                max_tokens=0,
                **placing(request),
                pooling=self._pooling.mode,
            )
            for index, each in enumerate(inputs)
        ]
        vectors = {}
        async with self._gateway.follow(specs, await asyncio.to_thread(make_tickets, specs)) as events:
            async for event in events:
                if event["type"] == "error" or event.get("finish_reason") == "cancelled":
                    raise StreamError(event.get("message", "It was cancelled."), code=event.get("code"))
                if event["type"] == "end":
                    vectors[event["index"]] = event["embedding"]
        return np.array([vectors[index] for index in range(len(inputs))], np.float32)


def _encode_all(
    request: EmbeddingRequest, limit: int, encode: Callable[[str | list[int], int | None], EncoderInput]
) -> list[EncoderInput]:
    most, inputs = cut_length(request.truncate_prompt_tokens, limit), []
    for index, text in enumerate(listed(request.input)):
        with naming("input", index):
            if not text:
                raise InvalidRequestError("It is empty.", "input")
            inputs.append(encode(text, most))
    return inputs


def _check_dimensions(request: EmbeddingRequest, size: int | None) -> None:
    if size and (request.dimensions or 0) > size:
        raise InvalidRequestError(
            f"`dimensions` is {request.dimensions}; this model has {size}.", "dimensions"
        )
