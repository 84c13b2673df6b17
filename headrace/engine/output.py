"""What a step hands to the output side. Nothing in it changes afterwards."""

import time
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from headrace.ops.batch import Ints, Score
from headrace.protocol.errors import StreamError


@dataclass(slots=True)
class StepOutput:
    """A step's results by sequence id. The fields are in the order in which they happened."""

    admitted: dict[str, int] = field(default_factory=dict)  # cached tokens, at a first admission
    scores: dict[str, list[Score]] = field(default_factory=dict)  # of a prompt, from its second token on
    embeddings: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    # A row for each new token: its sequence, and its result (see ops/batch.py).
    sequence_ids: list[str] = field(default_factory=list)
    results: Ints = field(default_factory=lambda: np.empty((0, 1), np.int32))
    finished: dict[str, StreamError | None] = field(default_factory=dict)

    admitted_at: float = field(default_factory=time.monotonic)  # a step begins by admitting
    # Of the forward pass that was read, if one was:
    num_batched_tokens: int = 0
    seconds: float = 0.0
