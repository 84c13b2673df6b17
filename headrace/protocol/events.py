"""A stream's events, and the result that they add up to. docs/api.md gives the format."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import orjson

EVENT_VERSION = 1

# Plain JSON objects, because readers must pass on the types and fields that they do not know.
Event = dict[str, Any]

to_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode


def make_event(type: str, seq: int, index: int, **fields: Any) -> Event:
    return {"v": EVENT_VERSION, "type": type, "seq": seq, "index": index, **fields}


def parse_event(text: bytes) -> Event:
    event: Event = orjson.loads(text)
    if type(event.get("seed")) is float:  # orjson reads no integer of over 64 bits
        event = json.loads(text)
    return event


def is_last(event: Event) -> bool:
    return event["type"] in ("end", "error")


def lost_event(seq: int, index: int) -> Event:
    return make_event("error", seq, index, code="stream_lost", message="Redis has lost it, or a part of it.")


class Positions:
    """Notices a gap, or a stream that ran again after Redis rolled it back and now has other tokens.

    `after` is the seq that the first event must follow.
    """

    def __init__(self, after: int | None = None) -> None:
        self._after = after
        self._next: int | None = None

    def checked(self, event: Event) -> Event:
        """The event, or an error if it does not follow the last."""
        after, self._after = self._after, event["seq"]
        if after is not None and event["seq"] != int(after) + 1:
            return lost_event(int(after) + 1, event["index"])
        expected, first = self._next, self._next
        if tokens := event.get("tokens"):
            first, self._next = tokens[0]["position"], tokens[-1]["position"] + 1
        elif event["type"] == "end":
            first = event["usage"]["completion_tokens"]
        return event if expected in (None, first) else lost_event(event["seq"], event["index"])


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0  # among the completion's

    def to_dict(self) -> dict[str, int]:
        """As an `end` event has it."""
        return {name: count for name, count in asdict(self).items() if count or name != "reasoning_tokens"}


@dataclass(slots=True)
class Result:
    """What a stream has delivered so far. It is complete once it has a `finish_reason` or an `error`."""

    id: str
    index: int = 0
    text: str = ""
    tokens: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None
    error: dict[str, str] | None = None
    usage: Usage = field(default_factory=Usage)
    timing: dict[str, float] = field(default_factory=dict)
    seed: int | None = None
    replica: str | None = None
    seq: int = -1
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    prompt_logprobs: list[dict[str, Any] | None] | None = None
    embedding: list[float] | None = None
    stop_reason: str | int | None = None  # the stop string or stop token id that ended it
    weight_version: str | None = None  # in a cluster with an admin key

    @property
    def token_ids(self) -> list[int]:
        return [token["id"] for token in self.tokens]

    @property
    def state(self) -> str:
        if self.error is not None:
            return "failed"
        if self.finish_reason is not None:
            return "finished"
        return "queued" if self.replica is None else "running"

    def add(self, event: Event) -> None:
        self.seq, self.index = event["seq"], event["index"]
        match event["type"]:
            case "start":
                self.seed, self.usage.prompt_tokens = event["seed"], event["prompt_tokens"]
                self.weight_version = event.get("weight_version")
            case "placed":
                self.replica, self.usage.cached_tokens = event["replica"], event["cached_tokens"]
                self.prompt_logprobs = event.get("prompt_logprobs", self.prompt_logprobs)
            case "tokens":
                self._add_output(event)
                self.usage.completion_tokens += len(event["tokens"])
            case "end":
                self._add_output(event)
                self.embedding = event.get("embedding")
                self.finish_reason, self.timing = event["finish_reason"], event["timing"]
                usage = event["usage"]
                self.usage = Usage(usage["prompt_tokens"], usage["completion_tokens"], usage["cached_tokens"])
                self.usage.reasoning_tokens = usage.get("reasoning_tokens", 0)
                self.stop_reason = event.get("stop_reason")
            case "error":
                self.error = {"code": event["code"], "message": event["message"]}

    def _add_output(self, event: Event) -> None:
        self.text += event.get("text", "")
        self.tokens += event.get("tokens", ())
        self.reasoning += event.get("reasoning", "")
        if calls := event.get("tool_calls"):
            # A replica of the first release that takes a stream over sends all its calls again.
            known = {call["id"] for call in self.tool_calls}
            self.tool_calls += [call for call in calls if call["id"] not in known]
