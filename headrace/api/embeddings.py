"""Embeddings, from the embedder or from a model that generates."""

import base64
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from headrace.api.admission import routing_fields
from headrace.api.encoding import Encode, check_finite, check_input, cut_length, naming
from headrace.api.gateway import Gateway
from headrace.api.models import Model, Served
from headrace.api.offload import offload
from headrace.api.prompts import Prompts, check_text_size
from headrace.api.tenants import new_stream_id
from headrace.models.files import fetch_model
from headrace.models.modules import read_text_config
from headrace.models.pooling import Pooling, read_pooling
from headrace.protocol.cluster import ModelInfo
from headrace.protocol.encoder_input import EncoderInput
from headrace.protocol.errors import InvalidRequestError, NotFoundError, StartupError, StreamError
from headrace.protocol.fields import listed
from headrace.protocol.queries import EmbeddingRequest
from headrace.protocol.spec import StreamSpec
from headrace.protocol.unknown import unknown_model
from headrace.text.embedding_inputs import EmbeddingInputs
from headrace.text.framing import encoder_tokenizer
from headrace.text.tokenizer import Tokenizer

_GROUP = 32  # inputs of one request that are streams at a time


class _Reader:
    """How one model takes its inputs and pools them. Without `has_embedder`, it runs on replicas."""

    def __init__(self, name: str, folder: Path, tokenizer: Tokenizer, has_embedder: bool) -> None:
        self.name, self.tokenizer, self._folder, self._has_embedder = name, tokenizer, folder, has_embedder
        self._inputs = EmbeddingInputs(folder, tokenizer)
        self._vocab_size = min(read_text_config(folder).get("vocab_size") or 2**31, tokenizer.num_ids)

    @cached_property
    def pooling(self) -> Pooling:
        try:
            pooling = read_pooling(self._folder)
        except StartupError as error:  # a served model that cannot embed still generates
            raise InvalidRequestError(error.message) from None
        if not (self._has_embedder or pooling.fits_the_engine):
            raise InvalidRequestError(
                f"{self.name} has modules that run only under --embedding-model.", "model"
            )
        return pooling

    @property
    def max_tokens(self) -> int:
        return self.pooling.max_tokens

    def for_embedder(self, text: str | list[int], most: int | None) -> EncoderInput:
        if isinstance(text, str):
            check_text_size(text, "input", self.max_tokens)
        encoded = self._inputs.encode(text, most)
        check_input(encoded, "input", self.max_tokens, self._vocab_size)
        return encoded

    def for_replica(
        self, prompts: Prompts, model: ModelInfo, text: str | list[int], most: int | None
    ) -> EncoderInput:
        if isinstance(text, str):
            prompts.check_text(text, "input", model, may_overflow=most is not None)
        ids = self._inputs.encode(text, most).ids
        if isinstance(text, str) and ids[:1] == [self.tokenizer.bos_id]:
            ids = self.tokenizer.with_bos(ids)  # only one, as in a prompt
        prompts.check(ids, "input", model)
        return EncoderInput(ids)


class Embeddings:
    """`embed` calls the embedder, if there is one. That one then also answers for the main model's name."""

    def __init__(self, gateway: Gateway, embed: Encode | None) -> None:
        self._gateway, self._embed, settings = gateway, embed, gateway.settings
        self._of_models: WeakKeyDictionary[Model, _Reader] = WeakKeyDictionary()
        self.embedder: _Reader | None = None
        if embed and settings.embedding_model and settings.embedding_model_name:
            folder = fetch_model(settings.embedding_model, weights=False)
            self.embedder = _Reader(settings.embedding_model_name, folder, encoder_tokenizer(folder), True)

    async def answer(self, request: EmbeddingRequest, size: int) -> dict[str, Any]:
        """`size` is the request's, in bytes."""
        reader, main = self.embedder, self._gateway.settings.model_name
        if reader and self._embed and request.model in (None, "", reader.name, main):
            _check_dimensions(request, reader.pooling.size)
            inputs = await offload(size, _encode_all, request, reader.max_tokens, reader.for_embedder)
            name, vectors = reader.name, await self._embed(inputs)
        else:
            served = await self._find(request.model)
            name, reader = served.name, self._reader_of(served.model)
            _check_dimensions(request, reader.pooling.size)
            inputs, vectors = await self._on_replicas(served, reader, request, size)
        _check_dimensions(request, vectors.shape[1])
        check_finite(vectors)

        vectors = vectors[:, : request.dimensions or reader.pooling.default_size]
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
        return {"object": "list", "data": data, "model": name, "usage": usage}

    async def _find(self, name: str | None) -> Served:
        try:
            return await self._gateway.find_serving(name)
        except NotFoundError:
            embedder = [self.embedder.name] if self.embedder else []
            raise unknown_model(name or "", [*embedder, *self._gateway.models.names()]) from None

    def _reader_of(self, model: Model) -> _Reader:
        if model not in self._of_models:
            name, admission = model.settings.model_name, model.admission
            self._of_models[model] = _Reader(name, admission.folder, admission.text.tokenizer, False)
        return self._of_models[model]

    async def _on_replicas(
        self, served: Served, reader: _Reader, request: EmbeddingRequest, size: int
    ) -> tuple[list[EncoderInput], Any]:
        model, prompts = await self._gateway.models.info(served.model), served.model.admission.prompts
        encode = partial(reader.for_replica, prompts, model)
        inputs = await offload(size, _encode_all, request, prompts.limit(model), encode)
        groups = [inputs[first : first + _GROUP] for first in range(0, len(inputs), _GROUP)]
        vectors = [
            await self._run(served, reader.pooling.mode, group, request, model, size) for group in groups
        ]
        return inputs, np.concatenate(vectors)

    async def _run(
        self,
        served: Served,
        pooling: str,
        inputs: list[EncoderInput],
        request: EmbeddingRequest,
        model: ModelInfo,
        size: int,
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
                **routing_fields(request),
                pooling=pooling,
            )
            for index, each in enumerate(inputs)
        ]
        vectors = {}
        async with self._gateway.follow(*await self._gateway.bind(served, specs, size)) as events:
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
