"""The phases of one attempt at a stream (queue, prefill, decode), as histograms and as spans."""

import time

from headrace.protocol.spec import StreamSpec
from headrace.protocol.tally import BUCKETS_TOKENS, Tally
from headrace.protocol.tracing import Attributes, Span, is_tracing


class Timeline:
    """Times are `time.monotonic()`. An attempt `is_resumed` if an earlier one gave tokens."""

    def __init__(self, spec: StreamSpec, submitted: float, is_resumed: bool, tally: Tally) -> None:
        self._spec, self._is_resumed, self._tally = spec, is_resumed, tally
        self._submitted, self._claimed = submitted, time.monotonic()
        self._admitted: float | None = None
        self._first_token: float | None = None  # of this attempt
        self._ended: float | None = None
        self._reason, self._error = "abort", ""  # unless it ends here
        self._num_cached = 0

    def admit(self, now: float, num_cached: int) -> None:
        """The scheduler has given it a slot."""
        self._admitted, self._num_cached, tally = now, num_cached, self._tally
        tally.add("prompt_tokens", len(self._spec.prompt_ids))
        tally.add("cached_tokens", num_cached)
        if not self._is_resumed:
            tally.observe("router_queue", self._claimed - self._submitted)
            tally.observe("queue", now - self._submitted)

    def note_first_token(self, now: float) -> None:
        self._first_token = now
        if not self._is_resumed:
            self._tally.observe("first_token", now - self._submitted)
            if self._admitted is not None:
                self._tally.observe("prefill", now - self._admitted)

    def end(self, reason: str, now: float, num_tokens: int, first_token_ms: float | None) -> None:
        """The last two are the stream's, over all its attempts."""
        self._ended, self._reason, tally = now, reason, self._tally
        num_prompt_tokens, elapsed = len(self._spec.prompt_ids), now - self._submitted
        tally.add(f"ended {reason}")
        tally.observe("whole", elapsed)
        tally.observe("prompt_length", num_prompt_tokens, BUCKETS_TOKENS)
        tally.observe("output_length", num_tokens, BUCKETS_TOKENS)
        tally.observe("max_tokens", self._spec.max_tokens, BUCKETS_TOKENS)
        if self._admitted is not None:
            tally.observe("inference", now - self._admitted)
            tally.observe("computed_length", num_prompt_tokens - self._num_cached, BUCKETS_TOKENS)
        if first_token_ms:
            decode_s = max(elapsed - first_token_ms / 1000, 0)
            tally.observe("decode", decode_s)
            if num_tokens > 1:
                tally.observe("per_token", decode_s / (num_tokens - 1))

    def fail(self, code: str) -> None:
        self._ended, self._reason, self._error = time.monotonic(), "error", code
        self._tally.add("ended error")

    def trace(self, replica_id: str, num_tokens: int) -> None:
        """Once, when the replica is done with it. The span and its `gen_ai` attributes have vLLM's names."""
        spec = self._spec
        if not (spec.traceparent and is_tracing()):
            return
        ended, admitted, first_token = self._ended or time.monotonic(), self._admitted, self._first_token
        attempt = Span("llm_request", spec.traceparent, self._claimed)
        for name, began, until in (
            ("queue", self._claimed, admitted),
            ("prefill", admitted, first_token),
            ("decode", first_token, ended),
        ):
            if began is not None and attempt.traceparent:
                Span(name, attempt.traceparent, began).end(until or ended)
        submitted = None if self._is_resumed else self._submitted
        attributes: Attributes = {
            "gen_ai.request.id": spec.id,
            "gen_ai.request.max_tokens": spec.max_tokens,
            "gen_ai.request.temperature": spec.sampling.temperature,
            "gen_ai.request.top_p": spec.sampling.top_p,
            "gen_ai.usage.prompt_tokens": len(spec.prompt_ids),
            "gen_ai.usage.completion_tokens": num_tokens,
            "gen_ai.latency.time_in_queue": _between(submitted, admitted),
            "gen_ai.latency.time_to_first_token": _between(submitted, first_token),
            "gen_ai.latency.time_in_model_prefill": _between(admitted, first_token),
            "gen_ai.latency.time_in_model_decode": _between(first_token, ended),
            "gen_ai.latency.time_in_model_inference": _between(admitted, ended),
            "gen_ai.latency.e2e": ended - self._submitted,
            "headrace.replica": replica_id,
            "headrace.cached_tokens": self._num_cached,
            "headrace.resumed": self._is_resumed,
            "headrace.finish_reason": self._reason,
        }
        attempt.end(ended, attributes, self._error or None)


def _between(began: float | None, ended: float | None) -> float | None:
    return None if began is None or ended is None else ended - began
