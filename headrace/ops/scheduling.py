"""Keeps other threads and processes from preempting the CPU kernels."""

import os
from contextlib import suppress


def give_way_to_kernels() -> None:
    """On waking, this thread waits for a core. Preempting a CPU kernel in mid-task would stall them all."""
    with suppress(AttributeError, OSError):  # only Linux has it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
