"""Makes steps smaller for a while after one has run out of GPU memory."""

import logging

logger = logging.getLogger(__name__)

_RECOVERY_STEPS = 256


class Headroom:
    def __init__(self, most_rows: int) -> None:
        self._most, self._limit, self._steps_left = most_rows, most_rows, 0

    @property
    def is_short(self) -> bool:
        return self._limit < self._most

    def next_limit(self) -> int:
        """The most rows of the next step."""
        self._steps_left -= 1
        if self._steps_left < 0 and self.is_short:
            self._limit, self._steps_left = min(2 * self._limit, self._most), _RECOVERY_STEPS
        return self._limit

    def shrink(self, num_rows: int) -> bool:
        """After a step of so many rows has failed. False if it could not be smaller."""
        logger.warning("A step of %d rows ran out of GPU memory.", num_rows)
        self._limit, self._steps_left = max(num_rows // 2, 1), _RECOVERY_STEPS
        return num_rows > 1
