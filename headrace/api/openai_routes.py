"""The OpenAI routes. Their streams last only as long as the connection."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import orjson
from fastapi import APIRouter, Request, Response

from headrace.api.bodies import read_request
from headrace.api.chat_shapes import ChatShapes
from headrace.api.deltas import stream_error
from headrace.api.embeddings import Embeddings
from headrace.api.gateway import Gateway
from headrace.api.openai_logprobs import Json
from headrace.api.openai_shapes import CompletionShapes, Shapes
from headrace.api.scores import share_scores
from headrace.api.wire import Reply, WhileConnected, error_body, version_header
from headrace.protocol.errors import HeadraceError
from headrace.protocol.events import Event, Result
from headrace.protocol.queries import EmbeddingRequest
from headrace.protocol.requests import ChatRequest, CompletionRequest, OpenAIRequest


def openai_routes(gateway: Gateway, embeddings: Embeddings) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    @routes.post("/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return WhileConnected(partial(_answer, gateway, ChatShapes, *await read_request(http, ChatRequest)))

    @routes.post("/completions")
    async def completions(http: Request) -> Response:
        return WhileConnected(
            partial(_answer, gateway, CompletionShapes, *await read_request(http, CompletionRequest))
        )

    @routes.post("/embeddings")
    async def embed(http: Request) -> Response:
        request, size = await read_request(http, EmbeddingRequest)

        async def answer(reply: Reply) -> None:
            await reply.json(await embeddings.answer(request, size), {})

        return WhileConnected(answer)

    return routes


async def _answer(
    gateway: Gateway, kind: type[Shapes[Any]], request: OpenAIRequest, size: int, reply: Reply
) -> None:
    served, specs, tickets = await gateway.admit(request, size)
    reply.headers = version_header(specs[0].weight_version)
    async with gateway.follow(specs, tickets) as events:
        if request.num_prompt_logprobs() is not None:
            events = share_scores(events, len(specs), request.n or 1)
        shapes = kind(request, served.name, specs, served.tokenizer)
        results = [Result(spec.id, spec.index) for spec in specs]
        if request.stream:
            await _stream(shapes, results, events, reply)
            return
        async for event in events:
            _record(results, event)
        is_slow = request.num_logprobs() is not None or request.prompt_logprobs is not None
        whole = await asyncio.to_thread(shapes.whole, results) if is_slow else shapes.whole(results)
        await reply.json(whole, _headers(results))


async def _stream(
    shapes: Shapes[Any], results: list[Result], events: AsyncIterator[Event], reply: Reply
) -> None:
    ending = "data: [DONE]\n\n"
    try:
        async for event in events:
            _record(results, event)
            if event["type"] == "start":
                continue
            if not reply.is_streaming:  # only now is the replica known
                await reply.start(_headers(results))
                if openings := await _openings(shapes, results):
                    await reply.write(openings)
            if chunks := shapes.chunks(event, results[event["index"]]):
                await reply.write("".join(map(_data, chunks)))
        ending = "".join(map(_data, shapes.closings(results))) + ending
    except HeadraceError as error:
        if not reply.is_streaming:
            raise
        ending = _data(error_body(error)) + ending
    await reply.write(ending, last=True)


async def _openings(shapes: Shapes[Any], results: list[Result]) -> str:
    def encode() -> str:
        return "".join(map(_data, shapes.openings(results)))

    return await asyncio.to_thread(encode) if results[0].prompt_logprobs else encode()


def _record(results: list[Result], event: Event) -> None:
    if event["type"] == "error":
        raise stream_error(event)
    results[event["index"]].add(event)


def _headers(results: list[Result]) -> dict[str, str]:
    replica = next((result.replica for result in results if result.replica), "")
    return {"x-headrace-replica": replica, "x-request-id": results[0].id}


def _data(content: Json) -> str:
    return f"data: {orjson.dumps(content).decode()}\n\n"
