"""What has moved between the tiers, and how fast each gives blocks back. Any thread may call it."""

import math
import threading
import time
from collections import defaultdict
from typing import NamedTuple

_LEAST_MEASURED_BYTES = 1 << 20  # less would show a tier's latency, and not its speed
_RATE_LASTS_S = 60.0  # a tier that was too slow is then tried again


class _Rate(NamedTuple):
    num_bytes: float
    seconds: float
    measured_at: float


class Meter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: defaultdict[str, float] = defaultdict(float)
        self._rates: dict[str, _Rate] = {}

    def add(self, tier: str, name: str, amount: float = 1) -> None:
        with self._lock:
            self._counts[f"tier_{name} {tier}"] += amount

    def counts(self) -> dict[str, float]:
        """As keys of a tally."""
        with self._lock:
            return dict(self._counts)

    def saved(self, tier: str, num_bytes: int, seconds: float) -> None:
        self.add(tier, "saved_bytes", num_bytes)
        self.add(tier, "save_seconds", seconds)

    def loaded(self, tier: str, num_bytes: int, seconds: float) -> None:
        self.add(tier, "loaded_bytes", num_bytes)
        self.add(tier, "load_seconds", seconds)
        if num_bytes >= _LEAST_MEASURED_BYTES:
            past = self._fresh_rate(tier) or _Rate(0, 0, 0)
            self._rates[tier] = _Rate(
                past.num_bytes / 2 + num_bytes, past.seconds / 2 + seconds, time.monotonic()
            )

    def stalled(self, tier: str) -> None:
        self._rates[tier] = _Rate(1, 1, time.monotonic())

    def bytes_per_s(self, tier: str) -> float:
        """Infinite while it is unknown, so that the tier gets tried."""
        rate = self._fresh_rate(tier)
        return rate.num_bytes / rate.seconds if rate else math.inf

    def rates(self) -> dict[str, float]:
        """Those that are known."""
        return {tier: rate for tier in list(self._rates) if math.isfinite(rate := self.bytes_per_s(tier))}

    def _fresh_rate(self, tier: str) -> _Rate | None:
        rate = self._rates.get(tier)
        return rate if rate and time.monotonic() - rate.measured_at < _RATE_LASTS_S else None
