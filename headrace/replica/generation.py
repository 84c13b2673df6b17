"""One attempt at a stream: turns its tokens into events, and keeps them until the stream is over."""

import math
from concurrent.futures import Future
from typing import Any

from headrace.engine.sampler import Logprobs
from headrace.engine.sequence import Sequence
from headrace.protocol.blocks import root_hash
from headrace.protocol.events import make_event, to_json
from headrace.streams.scripts import Claim, Write
from headrace.text.decoding import TextStream
from headrace.text.tokenizer import Tokenizer


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 2)


class Generation:
    """Times are `time.monotonic()`, and `began` is the stream's submission on that clock."""

    def __init__(self, claim: Claim, tokenizer: Tokenizer, began: float) -> None:
        spec = self.spec = claim.spec
        self.sequence = Sequence(
            id=claim.attempt,
            token_ids=spec.prompt_ids + claim.token_ids,
            num_prompt_tokens=len(spec.prompt_ids),
            max_tokens=spec.max_tokens,
            sampling=spec.sampling,
            end_token_ids=frozenset(spec.eos_token_ids + spec.stop_token_ids),
            root_hash=root_hash(spec.fingerprint, spec.cache_salt),
        )
        self.over: Future[None] = Future()  # its last event is in Redis, or another attempt has the stream
        self.ended = False
        self._claim, self._special_ids = claim, tokenizer.special_ids
        self._began = self._last_token_at = began
        self._first_token_at: float | None = None

        options = spec.options
        self._decoder = TextStream(
            tokenizer,
            spec.prompt_ids,
            spec.stop,
            options.skip_special_tokens,
            not options.stream_partial_tokens,
        )
        # Replaying the ids brings back whatever the last attempt was holding back.
        self._held_text = "".join(map(self._decoder.push, claim.token_ids))[claim.text_length :]
        self._held_tokens: list[dict[str, Any]] = []
        self._held_until = math.inf

        self._events: list[str] = []  # from claim.last_seq + 1 on
        self._token_ids = list(claim.token_ids)  # those in events
        self._text_length = claim.text_length
        self._num_events_sent, self._num_tokens_sent = 0, len(self._token_ids)

    @property
    def due(self) -> float:
        """When there is next something to write."""
        return 0.0 if self._num_events_sent < len(self._events) else self._held_until

    def place(self, replica: str, now: float) -> None:
        self._emit("placed", replica=replica, cached_tokens=self.sequence.num_cached_tokens)
        self._last_token_at = now

    def add(self, token_id: int, logprobs: Logprobs | None, now: float) -> None:
        """Takes the token that the engine has just appended to the sequence."""
        spec = self.spec
        is_first = self._first_token_at is None
        if is_first:
            self._first_token_at = now
        if not self._held_tokens:
            self._held_until = now + spec.options.max_token_latency_ms / 1000
        self._held_tokens.append(self._describe(token_id, logprobs, now))
        is_end = token_id in self.sequence.end_token_ids
        if not is_end or token_id in self._special_ids:
            self._held_text += self._decoder.push(token_id)

        if self._decoder.stopped or self.sequence.is_finished:
            self._held_text += self._decoder.flush()
            stopped = self._decoder.stopped or token_id in spec.stop_token_ids
            self._end("stop" if stopped else "eos" if is_end else "length", now)
        elif is_first or len(self._held_tokens) == spec.options.batch_size:
            self._release()

    def fail(self, code: str, message: str) -> None:
        self._release()
        self._emit("error", code=code, message=message)
        self.ended = True

    def take_write(self, now: float) -> Write:
        """All that Redis has not been sent. A write with no events still checks the fence."""
        if self._held_until <= now:
            self._release()
        write = Write(
            stream_id=self.spec.id,
            attempt=self._claim.attempt,
            first_seq=self._claim.last_seq + 1 + self._num_events_sent,
            events=self._events[self._num_events_sent :],
            first_token=self._num_tokens_sent,
            token_ids=self._token_ids[self._num_tokens_sent :],
            text_length=self._text_length,
            ends=self.ended,
        )
        self._num_events_sent, self._num_tokens_sent = len(self._events), len(self._token_ids)
        return write

    def rewind(self, last_seq: int) -> None:
        """Sends everything after `last_seq` again: a write failed, or Redis rolled back."""
        self._num_events_sent, self._num_tokens_sent = max(last_seq - self._claim.last_seq, 0), 0

    def _describe(self, token_id: int, logprobs: Logprobs | None, now: float) -> dict[str, Any]:
        kind = "special" if token_id in self._special_ids else "generated"
        token: dict[str, Any] = {"id": token_id, "position": self.sequence.num_generated - 1, "kind": kind}
        if logprobs is not None:
            token["logprob"] = logprobs.chosen
            token["top_logprobs"] = [{"id": other, "logprob": logprob} for other, logprob in logprobs.top]
        if self.spec.options.include_timing:
            token["time_ms"], token["elapsed_ms"] = _ms(now - self._last_token_at), _ms(now - self._began)
            token["tokens_per_s"] = self._rate(now)
        self._last_token_at = now
        return token

    def _rate(self, now: float) -> float:
        return round(self.sequence.num_generated / max(now - self._began, 1e-6), 2)

    def _release(self) -> None:
        if self._held_tokens:
            self._emit("tokens", text=self._held_text, tokens=self._held_tokens)
            self._token_ids += [token["id"] for token in self._held_tokens]
            self._text_length += len(self._held_text)
            self._held_text, self._held_tokens, self._held_until = "", [], math.inf

    def _end(self, reason: str, now: float) -> None:
        self._release()
        usage = {
            "prompt_tokens": self.sequence.num_prompt_tokens,
            "completion_tokens": self.sequence.num_generated,
            "cached_tokens": self.sequence.num_cached_tokens,
        }
        timing = {
            "first_token_ms": _ms((self._first_token_at or now) - self._began),
            "total_ms": _ms(now - self._began),
            "tokens_per_s": self._rate(now),
        }
        self._emit("end", finish_reason=reason, usage=usage, timing=timing)
        self.ended = True

    def _emit(self, type: str, **fields: Any) -> None:
        seq = self._claim.last_seq + 1 + len(self._events)
        self._events.append(to_json(make_event(type, seq, self.spec.index, **fields)))
