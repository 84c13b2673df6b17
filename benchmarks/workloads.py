"""The five workloads. Standard library only: a worker may import this from another environment."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Request:
    """The end-of-sequence token is ignored, so exactly `max_tokens` come back."""

    prompt: list[int]
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    fields: dict[str, Any] = field(default_factory=dict)  # more of the body, for Headrace over HTTP


# Callers start together. Each sends its next request when its last one has ended.
Callers = list[list[Request]]


@dataclass(frozen=True, slots=True)
class Tokens:
    """Fresh random ids, so that nothing is cached from an earlier round or an earlier run."""

    vocab_size: int
    scale: float = 1.0

    def count(self, length: int) -> int:
        return max(1, round(length * self.scale))

    def draw(self, length: int) -> list[int]:
        # Special tokens sit at one end of a vocabulary or the other.
        return random.choices(range(self.vocab_size // 8, self.vocab_size * 7 // 8), k=self.count(length))


def unrelated(tokens: Tokens, num_callers: int, num_in: int, num_out: int) -> Callers:
    return [[Request(tokens.draw(num_in), tokens.count(num_out))] for _ in range(num_callers)]


def fanout(tokens: Tokens) -> Callers:
    return [[Request(tokens.draw(1024), tokens.count(64), temperature=0.8, top_p=0.95)]] * 16


def chat(tokens: Tokens) -> Callers:
    """Each turn extends the last prompt by a 32-token reply and 96 new tokens.

    Servers return text, not ids, so for every target random ids stand in for the reply. All targets
    then get the same prompts: each can reuse the last prompt's keys and values, and none the reply's.
    """
    system = tokens.draw(512)
    callers = []
    for _ in range(16):
        history, turns = system, []
        for _ in range(4):
            turns.append(Request(history + tokens.draw(96), tokens.count(32)))
            history = turns[-1].prompt + tokens.draw(32)
        callers.append(turns)
    return callers


WORKLOADS: dict[str, Callable[[Tokens], Callers]] = {
    "solo": lambda tokens: unrelated(tokens, 1, 64, 128),
    "batch": lambda tokens: unrelated(tokens, 32, 128, 128),
    "prefill": lambda tokens: unrelated(tokens, 1, 2048, 1),
    "fanout": fanout,
    "chat": chat,
}


def counted_tokens(workload: str, callers: Callers) -> int:
    """The numerator of a rate: prompt tokens for `prefill`, output tokens for the rest."""
    requests = [request for caller in callers for request in caller]
    return sum(len(request.prompt) if workload == "prefill" else request.max_tokens for request in requests)
