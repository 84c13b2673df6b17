"""Sets each step's token budget: small while streams are decoding, and after running out of memory."""

import logging
import math

import numpy as np

from headrace.engine.slots import Plan, Slots

logger = logging.getLogger(__name__)

# A step must read the weights however few rows it has, so fewer prompt tokens would shorten it little.
_LEAST_PROMPT_TOKENS = 12
_RECOVERY_STEPS = 256  # before the row limit doubles again


class Pacer:
    """Learns this machine's prefill speed, to keep a step within `target_s`.

    Work is counted in tokens at position 0. One at `even_position` counts twice, because its attention costs
    as much as its matrix products.
    """

    def __init__(self, target_s: float, even_position: float, most_rows: int) -> None:
        self._target_s, self._even_position = target_s, even_position
        self._seconds_per_token = math.inf
        self.row_limit, self._most_rows, self._steps_to_recovery = most_rows, most_rows, 0

    @property
    def tokens_per_s(self) -> float:
        """The prefill speed, or 0 before the first prefill."""
        return 1 / self._seconds_per_token

    def seconds_to_compute(self, start: int, end: int) -> float:
        """Estimates the prefill of positions `start` to `end`. Infinite before the first prefill."""
        return self._seconds_per_token * (end - start) * (1 + (start + end) / 2 / self._even_position)

    def budget(self, slots: Slots) -> int:
        """The next step's token budget. It is cut only when the step has both prefills and decodes."""
        if not self._target_s or slots.gap.max() <= 1 or not (slots.gap == 1).any():
            return self.row_limit
        costs = 1 + slots.starts / self._even_position
        decoding, costliest = costs[slots.gap == 1], costs[slots.gap > 1].max()
        # Where the decodes alone take the whole target, prefills still get half as much work as they do.
        left = max(self._target_s / self._seconds_per_token - decoding.sum(), len(decoding) / 2)
        return min(len(decoding) + max(int(left / costliest), _LEAST_PROMPT_TOKENS), self.row_limit)

    def observe(self, plan: Plan, seconds: float) -> None:
        """Learns from a step that took `seconds`."""
        self._steps_to_recovery -= 1
        if self._steps_to_recovery < 0 and self.row_limit < self._most_rows:
            self.row_limit = min(2 * self.row_limit, self._most_rows)
            self._steps_to_recovery = _RECOVERY_STEPS
        counts = plan.runs["count"]
        is_prefill = plan.runs["offset"] < -1
        if counts[is_prefill].sum() >= _LEAST_PROMPT_TOKENS:
            mean_positions = plan.ends - counts / 2
            measured = seconds / float(np.dot(counts, 1 + mean_positions / self._even_position))
            # A slower step sets the estimate. A faster one moves it only halfway.
            known = self._seconds_per_token
            self._seconds_per_token = measured if math.isinf(known) else max(measured, (known + measured) / 2)

    def shrink(self, num_rows: int) -> None:
        """Halves the budget after a step of `num_rows` ran out of memory."""
        logger.warning("A step of %d rows ran out of GPU memory.", num_rows)
        self.row_limit, self._steps_to_recovery = max(num_rows // 2, 1), _RECOVERY_STEPS
