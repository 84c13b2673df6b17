"""Reads a trace in Mooncake's format: JSON Lines with `timestamp`, `input_length` and `hash_ids`."""

import json
import random
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import BenchmarkError

TRACE_BLOCK = 512  # tokens for each of `hash_ids`
_SPREAD_S = 30


class Arrival(NamedTuple):
    time: float
    num_tokens: int
    ids: list[int]
    copy: int = 0


def read_trace(path: Path) -> list[Arrival]:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise BenchmarkError(f"cannot read {path}: {error}") from None
    arrivals = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                row = json.loads(line)
                ids = [int(each) for each in row["hash_ids"]]
                arrivals.append(Arrival(row["timestamp"] / 1000, int(row["input_length"]), ids))
            except (ValueError, KeyError, TypeError) as error:
                raise BenchmarkError(f"{path}, line {number}, is not a request: {error!r}") from None
    if not arrivals:
        raise BenchmarkError(f"{path} has no requests")
    return arrivals


def multiply(arrivals: list[Arrival], copies: int) -> list[Arrival]:
    """In order of time. Copies share no blocks, and each starts a little later than the first."""
    shifts = [0, *(random.Random(copy).uniform(0, _SPREAD_S) for copy in range(1, copies))]
    moved = [
        each._replace(time=each.time + shift, copy=copy)
        for copy, shift in enumerate(shifts)
        for each in arrivals
    ]
    return sorted(moved, key=lambda each: each.time)
