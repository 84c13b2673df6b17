"""The responses that a tenant has stored, and the conversations that go on from them."""

import re
from dataclasses import dataclass
from typing import Any

import orjson

from headrace.api.gateway import Gateway
from headrace.api.responses.output import Output
from headrace.protocol.errors import HeadraceError, NotFoundError
from headrace.streams.records import NEWER_RECORD
from headrace.streams.responses import StoredResponses
from headrace.streams.store import PAGE_EVENTS

Json = dict[str, Any]
RESPONSE_VERSION = 1
_RESPONSE_ID = re.compile("resp_([0-9a-f]{32})")
_OUTPUT_ITEM_ID = re.compile("(?:msg|fc|rs)_([0-9a-f]{32})_[0-9]{1,9}")


@dataclass(slots=True)
class Record:
    response: Json  # of one in the background, as it was at its start
    items: list[Json]  # the whole conversation before its output
    context_key: str
    replica: str = ""
    size: int = 0  # in bytes, as it was stored

    @property
    def stream_id(self) -> str:
        return str(self.response["id"]).removeprefix("resp_")

    def to_json(self) -> bytes:
        fields = {"response": self.response, "items": self.items, "context_key": self.context_key}
        return orjson.dumps({"v": RESPONSE_VERSION, "replica": self.replica, **fields})


class History:
    def __init__(self, gateway: Gateway) -> None:
        self.stored = StoredResponses(gateway.store, gateway.settings.response_ttl_s)
        self._gateway = gateway

    async def find(self, response_id: str) -> Record:
        """As it was stored."""
        found = _RESPONSE_ID.fullmatch(response_id)
        text = await self.stored.get(found[1]) if found and self._gateway.tenants.owns(found[1]) else None
        if text is None:
            raise NotFoundError(f"Response with id {response_id[:80]!r} not found. It may have expired.")
        fields = orjson.loads(text)
        if fields["v"] != RESPONSE_VERSION:
            raise HeadraceError(f"A newer release stored the response {response_id}.", code=NEWER_RECORD)
        return Record(
            fields["response"], fields["items"], fields["context_key"], fields["replica"], len(text)
        )

    async def current(self, response_id: str) -> Record:
        return await self.with_output(await self.find(response_id))

    def output_of(self, record: Record) -> Output:
        """To read its stream's events into."""
        model = self._gateway.models.last_known(record.response["model"])
        return Output(record.response, model.admission.text.tokenizer)

    async def with_output(self, record: Record) -> Record:
        """One in the background is brought up to date from its stream's log."""
        if not record.response["background"]:
            return record
        output, after = self.output_of(record), -1
        while True:
            events, end = await self._gateway.store.read(record.stream_id, after)
            if end is None:  # a poll of a running one needs only its status, however long its log is
                events = [event for event in events if event["type"] in ("start", "placed")][:2]
            for event in events:
                output.read(event)
            if len(events) < PAGE_EVENTS:
                break
            after = events[-1]["seq"]
        record.response, record.replica = output.response, output.replica
        return record


def response_of(item_id: str) -> str:
    """The id of the response whose output has this item, or "" if no item has such an id."""
    found = _OUTPUT_ITEM_ID.fullmatch(item_id)
    return f"resp_{found[1]}" if found else ""
