"""Admits one turn of a conversation: its earlier items, its own, and the stream that answers them."""

from dataclasses import dataclass, replace
from typing import Any

import orjson

from headrace.api.gateway import Gateway
from headrace.api.offload import offload
from headrace.api.responses.history import History, Record
from headrace.api.responses.items import checked_item, referenced_id, to_messages
from headrace.api.responses.output import new_response
from headrace.api.responses.references import referenced_items
from headrace.api.responses.request import ResponsesRequest, rename_fields
from headrace.api.uploads import MAX_BODY_BYTES, current_upload
from headrace.protocol.cluster import Ticket
from headrace.protocol.errors import HeadraceError, InvalidRequestError, NotFoundError, TooLargeError
from headrace.protocol.requests import ChatRequest
from headrace.protocol.spec import StreamSpec

Json = dict[str, Any]
MAX_CONVERSATION_BYTES = 2 * MAX_BODY_BYTES


@dataclass(slots=True)
class Turn:
    record: Record
    specs: list[StreamSpec]
    tickets: list[Ticket]


async def admit_turn(gateway: Gateway, history: History, request: ResponsesRequest, size: int) -> Turn:
    earlier: list[Json] = []
    previous = None
    if request.previous_response_id:
        previous = await _previous(history, request.previous_response_id)
        earlier, size = previous.items + previous.response["output"], _grown(size, previous.size)
        if not request.prompt_cache_key:
            request.context_key = request.context_key or previous.context_key
    referenced: dict[int, Json] = {}
    if any(map(referenced_id, request.items())):
        referenced = await referenced_items(history, request.items())
        for item in referenced.values():
            size = _grown(size, len(orjson.dumps(item)))
    try:
        items, chat = await offload(size, _translate, request, earlier, referenced)
        served, specs, tickets = await gateway.admit(chat, size)
    except HeadraceError as error:
        rename_fields(error)
        raise
    if previous:
        tickets = [replace(tickets[0], home=previous.replica)]
    response = new_response(request, specs[0], served.name)
    # A first turn has no key of its own, so that it goes where its prefix is. Its id is the later turns' key.
    context_key = request.context_key or request.prompt_cache_key or response["id"]
    return Turn(Record(response, items, context_key), specs, tickets)


def _translate(
    request: ResponsesRequest, earlier: list[Json], referenced: dict[int, Json]
) -> tuple[list[Json], ChatRequest]:
    own = enumerate(request.items())
    items = earlier + [referenced.get(place) or checked_item(item, f"input.{place}") for place, item in own]
    if not (messages := to_messages(request.instructions, items)):
        raise InvalidRequestError("`input` is required.", "input")
    return items, request.to_chat(messages)


async def _previous(history: History, response_id: str) -> Record:
    try:
        previous = await history.current(response_id)
    except NotFoundError:
        message = f"Previous response with id {response_id[:80]!r} not found. It may have expired."
        raise InvalidRequestError(message, "previous_response_id", "previous_response_not_found") from None
    if previous.response["status"] in ("queued", "in_progress"):
        raise InvalidRequestError("The previous response has not finished.", "previous_response_id")
    return previous


def _grown(size: int, more: int) -> int:
    """What is read from Redis counts like the body."""
    if size + more > MAX_CONVERSATION_BYTES:
        raise TooLargeError(f"The conversation is over {MAX_CONVERSATION_BYTES >> 20} MiB.", "input")
    current_upload.get().charge(more)
    return size + more
