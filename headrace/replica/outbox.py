"""Decides when a stream's tokens become events, and keeps the events until Redis has them all."""

import math
from dataclasses import dataclass, replace
from typing import Any

import orjson

from headrace.protocol.events import make_event
from headrace.replica.calls import merged_deltas
from headrace.streams.scripts import Claim, Write

Json = dict[str, Any]


@dataclass(slots=True)
class Held:
    """Decoded output that has not become an event yet."""

    since: float
    tokens: list[Json]  # none for what the stream's end released; one at most where events have a size
    text: str
    reasoning: str = ""
    tool_calls: tuple[Json, ...] = ()
    tool_call_deltas: tuple[Json, ...] = ()


class Outbox:
    def __init__(self, claim: Claim) -> None:
        self.ended = False
        self.due = math.inf  # when there is next something to write
        self._claim, options = claim, claim.spec.options
        self._emits, self._latency_s = options.emit_tokens, options.max_token_latency_ms / 1000
        self._interval_s = options.min_token_interval_ms / 1000
        self._batch_size = options.batch_size or (1 if self._interval_s else 1 << 62)
        self._held: list[Held] = []
        self._not_before = -math.inf
        self._ending: tuple[str, Json] | None = None

        self._events: list[bytes] = []  # from claim.last_seq + 1 on
        self._token_ids = list(claim.token_ids)  # those that another attempt would go on from
        self._text_length = claim.text_length
        self._num_events_sent, self._num_tokens_sent = 0, len(self._token_ids)

    def emit(self, type: str, fields: Json) -> None:
        seq = self._claim.last_seq + 1 + len(self._events)
        self._events.append(orjson.dumps(make_event(type, seq, self._claim.spec.index) | fields))
        self.due = 0.0

    def expect(self, since: float) -> None:
        """Notes that a token came at `since`, and will be decoded and passed to `hold` when it is due."""
        if self._emits:
            self.due = min(self.due, since + self._latency_s)

    def hold(self, held: Held) -> None:
        self._held.append(held)
        if not self._emits:
            self._token_ids += [
                each["id"] for each in held.tokens if each["position"] >= len(self._token_ids)
            ]
        else:
            self.due = min(self.due, self._release_at())

    def end(self, type: str, now: float, **fields: Any) -> None:
        """Sets the stream's last event, which goes out after whatever is held."""
        self._ending = type, fields
        self._release(now)

    def hurry(self) -> None:
        """Turns off `min_token_interval_ms`, so that what is held is not paced."""
        self._interval_s, self._not_before = 0.0, -math.inf

    def take_write(self, now: float) -> Write:
        """Returns what is due and not yet sent. Even a write with no events checks the fence."""
        next_due = self._release(now)
        write = Write(
            stream_id=self._claim.spec.id,
            attempt=self._claim.attempt,
            first_seq=self._claim.last_seq + 1 + self._num_events_sent,
            events=self._events[self._num_events_sent :],
            first_token=self._num_tokens_sent,
            token_ids=self._token_ids[self._num_tokens_sent :],
            text_length=self._text_length,
            ends=self.ended,
        )
        self._num_events_sent, self._num_tokens_sent = len(self._events), len(self._token_ids)
        self.due = next_due
        return write

    def rewind(self, last_seq: int) -> None:
        """Sends everything after `last_seq` again: a write failed, or Redis rolled back."""
        if last_seq < self._claim.last_seq:  # to before this attempt, so nobody has those events
            self._claim, self._events, self.ended = replace(self._claim, last_seq=last_seq), [], True
            self._held.clear()
            self.emit("error", {"code": "stream_lost", "message": "Redis has lost a part of it."})
        self._num_events_sent, self._num_tokens_sent = max(last_seq - self._claim.last_seq, 0), 0
        if self._num_events_sent < len(self._events):
            self.due = 0.0

    def _release(self, now: float) -> float:
        """Makes events of what is due, and returns when the rest will be."""
        while (release_at := self._release_at()) <= now:
            count = self._batch_size
            if count < len(self._held) and not self._held[count].tokens:
                count += 1  # the text that the stream's end released goes with the last token
            output = _joined(self._held[:count])
            del self._held[:count]
            self.emit("tokens", output)
            self._token_ids += [token["id"] for token in output["tokens"]]
            self._text_length += len(output["text"])
            self._not_before = now + self._interval_s * len(output["tokens"])
        self.due = min(self.due, release_at)
        if self._ending and not self.ended and not (self._emits and self._held):
            type, fields = self._ending
            self.emit(type, fields if self._emits else fields | _joined(self._held))
            self.ended = True
        return release_at

    def _release_at(self) -> float:
        if not self._held or not self._emits:
            return math.inf
        is_first = len(self._token_ids) == len(self._claim.token_ids)
        at_once = is_first or self._ending or len(self._held) >= self._batch_size
        return max(self._held[0].since + (0 if at_once else self._latency_s), self._not_before)


def _joined(held: list[Held]) -> Json:
    text = reasoning = ""
    tokens: list[Json] = []
    calls: list[Json] = []
    deltas: list[Json] = []
    for each in held:
        text += each.text
        reasoning += each.reasoning
        calls += each.tool_calls
        deltas += each.tool_call_deltas
        tokens += each.tokens
    output: Json = {"text": text, "tokens": tokens}
    if reasoning:
        output["reasoning"] = reasoning
    if deltas:
        output["tool_call_deltas"] = merged_deltas(deltas)
    if calls:
        output["tool_calls"] = calls
    return output
