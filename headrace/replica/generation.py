"""One attempt at a stream: turns its tokens into text, and decides how it ends."""

import math
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.ops.batch import Logprobs, Score
from headrace.protocol.tally import Tally
from headrace.replica.calls import CallShapes
from headrace.replica.outbox import Held, Json, Outbox
from headrace.replica.timeline import Timeline
from headrace.streams.scripts import Claim, Write
from headrace.text.reply_decoder import ReplyDecoder
from headrace.text.reply_parts import Piece
from headrace.text.tokenizer import Tokenizer


class Generation:
    """Times are `time.monotonic()`, and `began` is the stream's submission on that clock."""

    def __init__(self, claim: Claim, tokenizer: Tokenizer, began: float, tally: Tally) -> None:
        spec, options = claim.spec, claim.spec.options
        if not options.emit_tokens and (options.include_confidence or spec.sampling.logprobs is not None):
            claim = replace(claim, token_ids=[])  # those numbers were never sent, and only the ids were kept
        self.claim, self.spec, self._options = claim, spec, options
        self.over: Future[bool] = Future()  # True: its last event is in Redis. False: it has lost the stream
        self.done = False  # it wants nothing more of the engine
        self.is_removed = False  # from the output thread, which `over` then tells
        self.outbox, self.deadline = Outbox(claim), began + spec.deadline - spec.created
        # What it needs of the engine, beside tokens. An earlier attempt's first token followed its scores.
        needs_confidence = options.include_confidence or options.min_confidence
        self.num_logprobs = (
            0 if needs_confidence and spec.sampling.logprobs is None else spec.sampling.logprobs
        )
        self.awaits_scores = spec.prompt_logprobs is not None and not claim.token_ids and not spec.pooling
        self.end_token_ids = frozenset(spec.eos_token_ids + spec.stop_token_ids)

        self._tally, self._special_ids = tally, tokenizer.special_ids
        self._began = self._last_token_at = began
        self._timeline = Timeline(spec, began, bool(claim.token_ids), tally)
        self._has_tokens = False  # of this attempt
        self._first_token_ms = claim.first_token_ms
        self._gaps: list[float] = []  # between tokens, which the tally has not had yet
        self._num_tokens, self._num_cached, self._replica = len(claim.token_ids), 0, ""
        self._decoder, self._calls = ReplyDecoder(spec, tokenizer), CallShapes(spec.id)
        # Tokens are decoded an event's worth at a time, unless each can end the stream or fill an event.
        self._is_eager = self._decoder.can_end_anywhere or any(
            (options.min_confidence, options.batch_size, options.min_token_interval_ms)
        )
        self._pending: list[tuple[int, Logprobs | None, float]] = []
        self._most_pending = 1

        # Replaying the ids brings back whatever the last attempt was holding back.
        held = self._held(began, self._identify(claim.token_ids, 0), self._decoder.push(claim.token_ids))
        if not options.emit_tokens:
            self.outbox.hold(held)

    def place(self, replica: str, num_cached: int, now: float) -> None:
        self._replica, self._num_cached, self._last_token_at = replica, num_cached, now
        self._timeline.admit(now, num_cached)
        if not self.awaits_scores:
            self.outbox.emit("placed", {"replica": replica, "cached_tokens": num_cached})

    def score(self, logprobs: list[Score]) -> None:
        pairs = zip(self.spec.prompt_ids[1:], logprobs, strict=True)
        scores = [None, *({"id": token_id, "rank": each.rank} | _odds(each) for token_id, each in pairs)]
        placed = {"replica": self._replica, "cached_tokens": self._num_cached, "prompt_logprobs": scores}
        self.outbox.emit("placed", placed)

    def add(self, token_id: int, logprobs: Logprobs | None, now: float) -> None:
        self._pending.append((token_id, logprobs, now))
        if len(self._pending) >= self._most_pending or token_id in self.end_token_ids:
            self._decode_pending()
        elif len(self._pending) == 1:
            self.outbox.expect(now)

    def end_with_embedding(self, vector: NDArray[np.float32], now: float) -> None:
        if np.isfinite(vector).all():
            self.end("length", now, embedding=vector.tolist())
        else:
            self.fail("invalid_logits", "The model's hidden states were not numbers.")

    def end(self, reason: str, now: float, **more: Any) -> None:
        self._decode_pending()
        tail = self._held(now, [], self._decoder.finish(is_cut=reason not in ("eos", "stop")))
        if tail.text or tail.reasoning or tail.tool_calls:
            self.outbox.hold(tail)
        if stop := self._decoder.stop_string:
            reason = "stop"
            if stop != self.spec.reply.end_text:
                more["stop_reason"] = stop
        elapsed = now - self._began
        usage = {
            "prompt_tokens": len(self.spec.prompt_ids),
            "completion_tokens": self._num_tokens,
            "cached_tokens": self._num_cached,
        }
        if self._decoder.num_reasoning_tokens:
            usage["reasoning_tokens"] = self._decoder.num_reasoning_tokens
        timing = {
            "first_token_ms": self._first_token_ms or _ms(elapsed),
            "total_ms": _ms(elapsed),
            "tokens_per_s": _rate(self._num_tokens, elapsed),
        }
        self.done = True
        self._timeline.end(reason, now, self._num_tokens, self._first_token_ms)
        self.outbox.end("end", now, finish_reason=reason, usage=usage, timing=timing, **more)

    def fail(self, code: str, message: str) -> None:
        if not self.done:
            self._decode_pending()
            self.done = True
            self._timeline.fail(code)
            self.outbox.hurry()
            self.outbox.end("error", self._last_token_at, code=code, message=message)

    def take_write(self, now: float) -> Write:
        self._decode_pending()
        if now >= self.deadline:
            self.deadline = math.inf
            self.outbox.hurry()
            if not self.done:
                self.end("timeout", now)
        write = self.outbox.take_write(now)
        write.first_token_ms = self._first_token_ms
        return write

    def rewind(self, last_seq: int) -> None:
        self.outbox.rewind(last_seq)
        if self.outbox.ended:
            self.done, self._pending = True, []

    def count_tokens(self) -> None:
        """Brings the tally up to date, which would cost too much for each token."""
        self._tally.add("output_tokens", len(self._gaps))
        self._tally.observe_all("next_token", self._gaps)
        self._gaps.clear()

    def trace(self, replica_id: str) -> None:
        self._timeline.trace(replica_id, self._num_tokens)

    def _decode_pending(self) -> None:
        """Only the last of them can end the stream."""
        pending, self._pending = self._pending, []
        if not pending:
            return
        last_id, logprobs, now = pending[-1]
        if logprobs and math.exp(logprobs.chosen) < self._options.min_confidence:
            return self.end("low_confidence", now)
        token_ids = [each[0] for each in pending]
        tokens = self._describe(token_ids, pending)
        is_end = last_id in self.end_token_ids
        piece = self._decoder.push(
            token_ids[:-1] if is_end and last_id not in self._special_ids else token_ids
        )
        self.outbox.hold(self._held(pending[0][2], tokens, piece))
        num_left = self.spec.max_tokens - self._num_tokens
        self._most_pending = 1 if self._is_eager else num_left
        if is_end and last_id in self.spec.stop_token_ids:
            self.end("stop", now, stop_reason=last_id)
        elif is_end or self._decoder.is_over:
            self.end("eos", now)  # or "stop", if that was a stop string
        elif num_left <= 0:
            self.end("length", now)

    def _describe(
        self, token_ids: list[int], pending: list[tuple[int, Logprobs | None, float]]
    ) -> list[Json]:
        options, tokens = self._options, self._identify(token_ids, self._num_tokens)
        for token, (_, logprobs, now) in zip(tokens, pending, strict=True):
            if logprobs and self.spec.sampling.logprobs is not None:
                token |= _odds(logprobs)
            if logprobs and options.include_confidence:
                token["confidence"] = math.exp(logprobs.chosen)
            gap, self._last_token_at = now - self._last_token_at, now
            if not self._has_tokens:
                self._note_first_token(now)
            else:
                self._gaps.append(gap)
            self._num_tokens += 1
            if options.include_timing:
                elapsed = now - self._began
                token["time_ms"], token["elapsed_ms"] = _ms(gap), _ms(elapsed)
                token["tokens_per_s"] = _rate(self._num_tokens, elapsed)
        return tokens

    def _note_first_token(self, now: float) -> None:
        self._has_tokens = True
        self._first_token_ms = self._first_token_ms or _ms(now - self._began)
        self._tally.add("output_tokens")
        self._timeline.note_first_token(now)

    def _identify(self, token_ids: list[int], first_position: int) -> list[Json]:
        return [
            {
                "id": each,
                "position": position,
                "kind": "special" if each in self._special_ids else "generated",
            }
            for position, each in enumerate(token_ids, first_position)
        ]

    def _held(self, since: float, tokens: list[Json], piece: Piece) -> Held:
        if not (piece.deltas or piece.calls):
            return Held(since, tokens, piece.text, piece.reasoning)
        calls, deltas = self._calls.whole(piece.calls), self._calls.deltas(piece.deltas)
        return Held(since, tokens, piece.text, piece.reasoning, calls, deltas)


def _odds(logprobs: Logprobs | Score) -> Json:
    top = [{"id": other, "logprob": logprob} for other, logprob in logprobs.top]
    return {"logprob": logprobs.chosen, "top_logprobs": top}


# Both round to two places. round() goes through decimal digits, and takes five times as long.
def _ms(seconds: float) -> float:
    return (seconds * 1e5 + 0.5) // 1 / 100


def _rate(num_tokens: int, seconds: float) -> float:
    return (100 * num_tokens / (seconds if seconds > 1e-6 else 1e-6) + 0.5) // 1 / 100
