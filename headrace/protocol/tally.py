"""Counts that travel in reports and become metrics. A key is a name, or a name and labels after a space.

A histogram has its sum under its name, and each bucket's count under its name and the bucket's index.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from functools import partial

Buckets = tuple[float, ...]  # the upper bounds, ascending

BUCKETS_S: Buckets = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
BUCKETS_TOKENS: Buckets = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
BUCKETS_STEP_TOKENS: Buckets = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)
BUCKETS_CHOICES: Buckets = (1, 2, 5, 10, 20, 50, 100)


class Tally(dict[str, float]):
    def add(self, key: str, amount: float = 1) -> None:
        self[key] = self.get(key, 0) + amount

    def merge(self, counts: Mapping[str, float]) -> None:
        for key, amount in counts.items():
            self.add(key, amount)

    def observe(self, name: str, value: float, buckets: Buckets = BUCKETS_S) -> None:
        self.add(f"{name} {bisect_left(buckets, value)}")
        self.add(name, value)

    def observe_all(self, name: str, seconds: list[float]) -> None:
        for bucket, count in Counter(map(partial(bisect_left, BUCKETS_S), seconds)).items():
            self.add(f"{name} {bucket}", count)
        self.add(name, sum(seconds))
