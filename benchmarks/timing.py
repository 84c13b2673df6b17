"""What a target reports about each request. Standard library only, like `workloads`."""

import math
from dataclasses import dataclass, field
from itertools import pairwise

from benchmarks.workloads import Callers


class BenchmarkError(Exception):
    """A target failed, or did other work than it was given."""


@dataclass(slots=True)
class Timing:
    """Times are seconds on the clock of the process that took them; only differences mean anything."""

    sent: float
    num_prompt_tokens: int
    num_output_tokens: int = 0
    chunks: list[float] = field(default_factory=list)  # when each piece of output arrived
    ended: float = 0.0

    @property
    def first_token(self) -> float:
        return self.chunks[0] - self.sent

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.chunks)]

    def add_tokens(self, count: int, now: float) -> None:
        self.num_output_tokens += count
        self.chunks.append(now)
        self.ended = now


def check_counts(callers: Callers, timings: list[Timing]) -> None:
    """`timings` holds the first caller's requests in order, then the second's, and so on."""
    requests = [request for caller in callers for request in caller]
    for request, timing in zip(requests, timings, strict=True):
        if (timing.num_prompt_tokens, timing.num_output_tokens) != (len(request.prompt), request.max_tokens):
            raise BenchmarkError(
                f"asked for {len(request.prompt)} tokens in and {request.max_tokens} out, "
                f"got {timing.num_prompt_tokens} in and {timing.num_output_tokens} out"
            )


def wall_time(timings: list[Timing]) -> float:
    return max(timing.ended for timing in timings) - min(timing.sent for timing in timings)


def percentile(values: list[float], percent: float) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]
