"""While sequences began on different versions of the weights, the versions take turns on the device."""

import time

import numpy as np
from numpy.typing import NDArray

from headrace.engine.slots import Slots
from headrace.engine.weights import Weights

_TURN_PER_CHANGE = 10  # a turn lasts so many times as long as changing to its version took


class Turns:
    def __init__(self, slots: Slots, weights: Weights) -> None:
        self._slots, self._weights, self._ends = slots, weights, 0.0

    def choose(self) -> NDArray[np.bool_] | None:
        """Activates the next step's version. Returns the slots that may have rows, or None for all."""
        waiting, active = self._slots.by_weights, self._weights.active
        if not waiting or (len(waiting) == 1 and active in waiting):
            return None
        if active not in waiting or time.monotonic() >= self._ends:
            keys, began = list(waiting), time.monotonic()
            active = keys[(keys.index(active) + 1) % len(keys)] if active in waiting else keys[0]
            self._weights.activate(active)
            self._ends = began + _TURN_PER_CHANGE * (time.monotonic() - began)
        may_run = np.zeros(len(self._slots.ids), bool)
        may_run[list(waiting[active])] = True
        return may_run
