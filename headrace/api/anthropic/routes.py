"""The routes under /v1/messages. A stream lasts only as long as its connection."""

from collections.abc import AsyncIterator
from functools import partial

from fastapi import APIRouter, Request, Response

from headrace.api.anthropic.errors import anthropic_error, request_id
from headrace.api.anthropic.output import Output, server_sent
from headrace.api.anthropic.request import CountRequest, MessagesRequest
from headrace.api.bodies import key_in_header, read_body
from headrace.api.gateway import Gateway
from headrace.api.offload import offload
from headrace.api.wire import Reply, WhileConnected, version_header
from headrace.protocol.errors import HeadraceError
from headrace.protocol.events import Event

_PING = server_sent("ping")


def anthropic_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter(prefix="/v1/messages")

    @routes.post("")
    async def create_message(http: Request) -> Response:
        return WhileConnected(partial(_answer, gateway, http, *await read_body(http, MessagesRequest)))

    @routes.post("/count_tokens")
    async def count_tokens(http: Request) -> Response:
        return WhileConnected(partial(_count, gateway, http, *await read_body(http, CountRequest)))

    return routes


async def _answer(gateway: Gateway, http: Request, request: MessagesRequest, size: int, reply: Reply) -> None:
    chat = await offload(size, request.to_chat)
    if not chat.context_key and (key := key_in_header(http, "x-session-id")):
        chat.context_key = key
    served, specs, tickets = await gateway.admit(chat, size)
    output, reply.headers = Output(request, served.name, specs[0]), version_header(specs[0].weight_version)
    async with gateway.follow(specs, tickets) as events:
        if request.stream:
            return await _stream(http, output, events, reply)
        async for event in events:
            output.collect(event)
        await reply.json(output.whole(), _headers(http, output))


async def _stream(http: Request, output: Output, events: AsyncIterator[Event], reply: Reply) -> None:
    reply.keep_alive = _PING
    try:
        async for event in events:
            if sent := output.stream(event):
                if not reply.is_streaming:  # only now is the replica known
                    await reply.start(_headers(http, output))
                await reply.write(sent, last=event["type"] == "end")
    except HeadraceError as error:
        if not reply.is_streaming:
            raise
        await reply.write(server_sent("error", **anthropic_error(error, request_id(http.scope))), last=True)


async def _count(gateway: Gateway, http: Request, request: CountRequest, size: int, reply: Reply) -> None:
    chat = await offload(size, request.to_chat)
    model = (await gateway.models.find(chat.model)).model
    num_tokens = await model.admission.count_tokens(chat, size, await gateway.models.info(model))
    await reply.json({"input_tokens": num_tokens}, {"request-id": request_id(http.scope)})


def _headers(http: Request, output: Output) -> dict[str, str]:
    return {"request-id": request_id(http.scope), "x-headrace-replica": output.replica}
