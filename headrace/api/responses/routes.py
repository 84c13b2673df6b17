"""The routes under /v1/responses."""

import asyncio
import re
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from headrace.api.bodies import read_request
from headrace.api.deltas import stream_error
from headrace.api.gateway import Gateway
from headrace.api.responses.history import History, Record
from headrace.api.responses.request import ResponsesRequest
from headrace.api.responses.turn import Turn, admit_turn
from headrace.api.wire import Reply, WhileConnected, json_response, list_response, typed_event, version_header
from headrace.protocol.errors import HeadraceError, InvalidRequestError, NotFoundError, UnavailableError
from headrace.streams.records import Kept

Json = dict[str, Any]


def response_routes(gateway: Gateway) -> APIRouter:
    routes, history = APIRouter(prefix="/v1/responses"), History(gateway)

    @routes.post("")
    async def create(http: Request) -> Response:
        return WhileConnected(partial(_answer, gateway, history, *await read_request(http, ResponsesRequest)))

    @routes.get("/{response_id}")
    async def get(response_id: str, http: Request) -> Response:
        if http.query_params.get("stream", "").lower() not in ("true", "1"):
            return json_response((await history.current(response_id)).response)
        after = _number(http, "starting_after", default=-1, least=-1, most=10**9)
        record = await history.find(response_id)
        _check_background(record, "streamed again")
        return WhileConnected(partial(_replay, gateway, history, record, after))

    @routes.post("/{response_id}/cancel")
    async def cancel(response_id: str) -> Response:
        record = await history.find(response_id)
        _check_background(record, "cancelled")
        await gateway.cancel([record.stream_id])
        return json_response((await history.with_output(record)).response)

    @routes.delete("/{response_id}")
    async def delete(response_id: str) -> Response:
        record = await history.find(response_id)
        with suppress(NotFoundError):
            await gateway.cancel([record.stream_id])
        await history.stored.delete(record.stream_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @routes.get("/{response_id}/input_items")
    async def input_items(response_id: str, http: Request) -> Response:
        limit = _number(http, "limit", default=20, least=1, most=100)
        order, after = http.query_params.get("order", "desc"), http.query_params.get("after")
        if order not in ("asc", "desc"):
            raise InvalidRequestError("`order` must be asc or desc.", "order")
        items = _listed_items(await history.find(response_id))
        return _page(items if order == "asc" else items[::-1], after, limit)

    return routes


async def _answer(
    gateway: Gateway, history: History, request: ResponsesRequest, size: int, reply: Reply
) -> None:
    turn = await admit_turn(gateway, history, request, size)
    reply.headers = version_header(turn.specs[0].weight_version)
    if not request.background:
        return await _answer_now(gateway, history, turn, bool(request.stream), reply)
    kept = Kept(turn.record.to_json(), history.stored.ttl_s)
    await asyncio.shield(gateway.submit_kept(turn.specs, turn.tickets, kept))
    if request.stream:
        await _replay(gateway, history, turn.record, -1, reply)
    else:
        await reply.json(turn.record.response, {"x-request-id": turn.record.stream_id})


async def _answer_now(
    gateway: Gateway, history: History, turn: Turn, is_streamed: bool, reply: Reply
) -> None:
    record, output = turn.record, history.output_of(turn.record)
    unsent: list[Json] = []
    try:
        async with gateway.follow(turn.specs, turn.tickets) as events:
            async for event in events:
                if event["type"] == "error" and not reply.is_streaming:
                    raise stream_error(event)
                unsent += output.read(event)
                if not is_streamed:
                    unsent.clear()
                elif unsent and event["type"] in ("placed", "tokens"):
                    await _send(reply, unsent, record.stream_id, output.replica)
                    unsent = []
    except HeadraceError as error:
        if not reply.is_streaming:
            raise
        return await reply.write(_interruption(error, output.num_events - 1), last=True)
    # Before the caller hears of its end, so that the next turn finds it.
    record.response, record.replica = output.response, output.replica
    if record.response["store"]:
        try:
            await history.stored.put(record.stream_id, record.to_json())
        except UnavailableError:  # the answer is still worth having
            record.response["store"] = False
    if is_streamed:
        unsent[-1]["response"] = record.response
        await _send(reply, unsent, record.stream_id, output.replica, last=True)
    else:
        await reply.json(record.response, _headers(record.stream_id, output.replica))


async def _replay(gateway: Gateway, history: History, record: Record, after: int, reply: Reply) -> None:
    """A background response's events that are numbered above `after`, until it ends."""
    output = history.output_of(record)
    await reply.start({"x-request-id": record.stream_id})
    async with aclosing(gateway.reader.events(record.stream_id)) as events:
        async for event in events:
            # The loss of a log is not in it, so its `response.failed` could have a number that was passed.
            is_lost_early = event.get("code") == "stream_lost" and output.num_events <= after
            if event.get("resumable") or is_lost_early:
                number = max(after, output.num_events - 1)
                return await reply.write(_interruption(stream_error(event), number), last=True)
            if unsent := [each for each in output.read(event) if each["sequence_number"] > after]:
                await reply.write(_server_sent(unsent))
    await reply.write("", last=True)


async def _send(reply: Reply, events: list[Json], stream_id: str, replica: str, last: bool = False) -> None:
    if not reply.is_streaming:  # only now is the replica known
        await reply.start(_headers(stream_id, replica))
    await reply.write(_server_sent(events), last)


def _interruption(error: HeadraceError, last_number: int) -> str:
    """It is no event of the response, so it repeats the last number."""
    fields = {"code": error.code, "message": error.message, "param": error.param}
    # OpenAI's spec has those fields at the top, and its client raises on `error`.
    return _server_sent([{"type": "error", "sequence_number": last_number, **fields, "error": fields}])


def _server_sent(events: list[Json]) -> str:
    return "".join(map(typed_event, events))


def _headers(stream_id: str, replica: str) -> dict[str, str]:
    return {"x-headrace-replica": replica, "x-request-id": stream_id}


def _check_background(record: Record, action: str) -> None:
    if not record.response["background"]:
        raise InvalidRequestError(f"Only a response made with `background: true` can be {action}.")


def _number(http: Request, name: str, default: int, least: int, most: int) -> int:
    text = http.query_params.get(name) or str(default)
    if not (re.fullmatch("-?[0-9]{1,10}", text) and least <= int(text) <= most):
        raise InvalidRequestError(f"`{name}` must be a whole number from {least} to {most}.", name)
    return int(text)


def _listed_items(record: Record) -> list[Json]:
    """Each has an id of its own, by which a page is found, though one item may have been named twice."""
    by_id: dict[str, Json] = {}
    for place, item in enumerate(record.items):
        is_named = "id" in item and item["id"] not in by_id
        item_id = item["id"] if is_named else f"item_{record.stream_id}_{place}"
        by_id[item_id] = {"status": "completed"} | item | {"id": item_id}
    return list(by_id.values())


def _page(items: list[Json], after: str | None, limit: int) -> Response:
    ids = [item["id"] for item in items]
    if after and after not in ids:
        raise InvalidRequestError("`after` is not the id of one of these items.", "after")
    start = ids.index(after) + 1 if after else 0
    return list_response(items[start : start + limit], has_more=start + limit < len(items))
