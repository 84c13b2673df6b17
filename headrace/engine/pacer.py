"""Keeps a step short while streams are waiting on it for their next token."""

import math
from collections.abc import Iterable

from headrace.engine.scheduler import Chunk
from headrace.engine.sequence import Sequence

# A step must read the weights however few rows it has, so fewer prompt tokens would shorten it little.
_LEAST_PROMPT_TOKENS = 12


class Pacer:
    """Learns this machine's speed from the steps that read prompts.

    Work is counted in tokens at position 0. One at `even_position` counts twice, because its attention
    costs as much as its matrix products.
    """

    def __init__(self, target_s: float, even_position: float) -> None:
        self._target_s, self._even_position = target_s, even_position
        self._seconds_per_token = math.inf

    @property
    def tokens_per_s(self) -> float:
        """0 until a prompt has been read."""
        return 1 / self._seconds_per_token

    def budget(self, running: list[Sequence], waiting: Iterable[Sequence], most: int) -> int:
        decoding = [sequence for sequence in running if sequence.gap == 1]
        if not decoding or not self._target_s:
            return most
        # A waiting prompt may turn out to be cached up to its end.
        positions = [sequence.num_computed for sequence in running if sequence.gap > 1]
        furthest = max([*positions, *(len(sequence.token_ids) for sequence in waiting)], default=None)
        if furthest is None:
            return most
        spent = sum(self._weight(sequence.num_computed) for sequence in decoding)
        # Where the streams alone take the whole target, prompts still get half as much work as they do.
        left = max(self._target_s / self._seconds_per_token - spent, len(decoding) / 2)
        rows = max(int(left / self._weight(furthest)), _LEAST_PROMPT_TOKENS)
        return min(len(decoding) + rows, most)

    def observe(self, chunks: list[Chunk], seconds: float) -> None:
        if sum(end - start for _, start, end in chunks if end - start > 1) >= _LEAST_PROMPT_TOKENS:
            measured = seconds / sum(
                (end - start) * self._weight((start + end) / 2) for _, start, end in chunks
            )
            # Believes a slow step at once, and a fast one by halves.
            known = self._seconds_per_token
            self._seconds_per_token = measured if math.isinf(known) else max(measured, (known + measured) / 2)

    def _weight(self, position: float) -> float:
        return 1 + position / self._even_position
