"""One attempt at a stream: turns its tokens into text, and decides how it ends."""

import math
from concurrent.futures import Future
from dataclasses import replace
from hashlib import blake2b
from typing import Any

from headrace.engine.readout import PromptEmbedding, PromptScores
from headrace.engine.sampler import Logprobs
from headrace.engine.sequence import Sequence
from headrace.protocol.blocks import context_of, root_hash
from headrace.protocol.spec import StreamSpec
from headrace.protocol.tally import Tally
from headrace.replica.outbox import Held, Json, Outbox
from headrace.streams.scripts import Claim, Write
from headrace.text.decoding import TextStream
from headrace.text.replies import Piece, ReplyParser, marker_tokens
from headrace.text.tokenizer import Tokenizer


class Generation:
    """Times are `time.monotonic()`, and `began` is the stream's submission on that clock."""

    def __init__(self, claim: Claim, tokenizer: Tokenizer, began: float, tally: Tally) -> None:
        self._tally = tally
        spec, options = claim.spec, claim.spec.options
        if not options.emit_tokens and (options.include_confidence or spec.sampling.logprobs is not None):
            claim = replace(claim, token_ids=[])  # those numbers were never sent, and only the ids were kept
        self.spec, self.sequence = spec, _make_sequence(claim)
        self.over: Future[None] = Future()  # its last event is in Redis, or another attempt has the stream
        self.done = False  # it wants nothing more of the engine
        self._outbox, self._special_ids = Outbox(claim), tokenizer.special_ids
        self._began = self._last_token_at = began
        self._deadline = began + spec.deadline - spec.created
        self._first_token_at: float | None = None
        self._num_tokens = len(claim.token_ids)
        self._placed: Json | None = None

        markers, whole_words = marker_tokens(spec.reply), not options.stream_partial_tokens
        self._decoder = TextStream(
            tokenizer, spec.prompt_ids, spec.stop, options.skip_special_tokens, whole_words, markers
        )
        self._parser = ReplyParser(spec.reply) if markers else None
        # Replaying the ids brings back whatever the last attempt was holding back.
        for position, token_id in enumerate(claim.token_ids):
            piece = self._parse(self._decoder.push(token_id))
            if not options.emit_tokens:
                self._hold([self._identify(token_id, position)], piece, began)

    @property
    def ended(self) -> bool:
        return self._outbox.ended

    @property
    def due(self) -> float:
        return min(self._outbox.due, math.inf if self.ended else self._deadline)

    def place(self, replica: str, now: float) -> None:
        self._placed = {"replica": replica, "cached_tokens": self.sequence.num_cached_tokens}
        self._tally.add("prompt_tokens", self.sequence.num_prompt_tokens)
        self._tally.add("cached_tokens", self.sequence.num_cached_tokens or 0)
        self._last_token_at = now
        if not isinstance(self.sequence.readout, PromptScores):
            self._announce()

    def add(self, token_id: int | None, logprobs: Logprobs | None, now: float) -> None:
        """Takes the engine's next token, or None when a stream that asked for none has been read."""
        self._announce()
        if token_id is None:
            self._end("length", now)
        elif logprobs and math.exp(logprobs.chosen) < self.spec.options.min_confidence:
            self._end("low_confidence", now)
        else:
            self._take(token_id, logprobs, now)
        self._outbox.release(now)

    def fail(self, code: str, message: str) -> None:
        if not self.done:
            self.done = True
            self._tally.add("ended error")
            self._outbox.end("error", code=code, message=message)
            self._outbox.hurry()
            self._outbox.release(self._last_token_at)

    def take_write(self, now: float) -> Write:
        if now >= self._deadline:
            self._outbox.hurry()
            if not self.done:
                self._end("timeout", now)
        self._outbox.release(now)
        return self._outbox.take_write()

    def rewind(self, last_seq: int) -> None:
        self._outbox.rewind(last_seq)
        self.done |= self._outbox.ended

    def _announce(self) -> None:
        if self._placed and not self.done:
            if isinstance(scores := self.sequence.readout, PromptScores):
                pairs = zip(self.spec.prompt_ids[1:], scores.logprobs, strict=True)
                self._placed["prompt_logprobs"] = [None, *({"id": id} | _odds(each) for id, each in pairs)]
            self._outbox.emit("placed", **self._placed)
            self._placed = None

    def _take(self, token_id: int, logprobs: Logprobs | None, now: float) -> None:
        self._tally.add("output_tokens")
        if self._first_token_at is not None:
            self._tally.observe("next_token", now - self._last_token_at)
        elif not self._num_tokens:
            self._tally.observe("first_token", now - self._began)
        self._first_token_at = now if self._first_token_at is None else self._first_token_at
        self._num_tokens += 1
        is_end = token_id in self.sequence.end_token_ids
        text = self._decoder.push(token_id) if not is_end or token_id in self._special_ids else ""
        self._hold([self._describe(token_id, logprobs, now)], self._parse(text), now)
        if self._decoder.stopped or token_id in self.spec.stop_token_ids:
            self._end("stop", now)
        elif is_end or self._num_tokens >= self.spec.max_tokens:
            self._end("eos" if is_end else "length", now)

    def _parse(self, text: str, final: bool = False) -> Piece:
        return self._parser.push(text, final) if self._parser else Piece(text)

    def _hold(self, tokens: list[Json], piece: Piece, now: float) -> None:
        calls = tuple(
            {"id": _call_id(self.spec, number), "type": "function", "function": call._asdict()}
            for number, call in enumerate(piece.calls)
        )
        self._outbox.hold(Held(now, tokens, piece.text, piece.reasoning, calls))

    def _identify(self, token_id: int, position: int) -> Json:
        return {
            "id": token_id,
            "position": position,
            "kind": "special" if token_id in self._special_ids else "generated",
        }

    def _describe(self, token_id: int, logprobs: Logprobs | None, now: float) -> Json:
        token, options = self._identify(token_id, self._num_tokens - 1), self.spec.options
        if logprobs and self.spec.sampling.logprobs is not None:
            token |= _odds(logprobs)
        if logprobs and options.include_confidence:
            token["confidence"] = math.exp(logprobs.chosen)
        if options.include_timing:
            token["time_ms"], token["elapsed_ms"] = _ms(now - self._last_token_at), _ms(now - self._began)
            token["tokens_per_s"] = self._rate(now)
        self._last_token_at = now
        return token

    def _rate(self, now: float) -> float:
        return round(self._num_tokens / max(now - self._began, 1e-6), 2)

    def _end(self, reason: str, now: float) -> None:
        if (tail := self._parse(self._decoder.flush(), final=True)) != Piece():
            self._hold([], tail, now)
        fields: dict[str, Any] = {"finish_reason": "stop" if self._decoder.stopped else reason}
        fields["usage"] = {
            "prompt_tokens": self.sequence.num_prompt_tokens,
            "completion_tokens": self._num_tokens,
            "cached_tokens": self.sequence.num_cached_tokens or 0,
        }
        fields["timing"] = {
            "first_token_ms": _ms((self._first_token_at or now) - self._began),
            "total_ms": _ms(now - self._began),
            "tokens_per_s": self._rate(now),
        }
        if isinstance(self.sequence.readout, PromptEmbedding) and reason == "length":
            if not (vector := self.sequence.readout.vector).isfinite().all():
                return self.fail("invalid_logits", "The model's hidden states were not numbers.")
            fields["embedding"] = vector.tolist()
        self.done = True
        self._tally.add(f"ended {fields['finish_reason']}")
        self._tally.observe("whole", now - self._began)
        self._outbox.end("end", **fields)


def _make_sequence(claim: Claim) -> Sequence:
    spec, options = claim.spec, claim.spec.options
    sequence = Sequence(
        id=claim.attempt,
        token_ids=spec.prompt_ids + claim.token_ids,
        num_prompt_tokens=len(spec.prompt_ids),
        max_tokens=spec.max_tokens,
        sampling=spec.sampling,
        end_token_ids=frozenset(spec.eos_token_ids + spec.stop_token_ids),
        root_hash=root_hash(spec.fingerprint, spec.cache_salt),
        context=context_of(spec.context_key),
        priority=max(spec.priority, 0) if spec.tenant else spec.priority,  # or it would outrank other tenants
        images=spec.images,
        speculative=options.speculative,
    )
    if spec.sampling.logprobs is None and (options.include_confidence or options.min_confidence):
        sequence.sampling = replace(spec.sampling, logprobs=0)
    if spec.pooling:
        sequence.readout = PromptEmbedding(len(spec.prompt_ids), spec.pooling)
    elif spec.prompt_logprobs is not None and not claim.token_ids:  # or they have been sent
        sequence.readout = PromptScores(spec.prompt_ids, spec.prompt_logprobs)
    return sequence


def _odds(logprobs: Logprobs) -> Json:
    top = [{"id": other, "logprob": logprob} for other, logprob in logprobs.top]
    return {"logprob": logprobs.chosen, "top_logprobs": top}


def _call_id(spec: StreamSpec, number: int) -> str:
    """Nine letters and digits, as Mistral's templates demand."""
    return blake2b(f"{spec.id} {number}".encode()).hexdigest()[:9]


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 2)
