"""What a replica tells the router: measured on the engine's thread, and gathered on the output thread."""

import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from headrace.engine.engine import Engine
from headrace.engine.sequence import Sequence
from headrace.protocol.blocks import distinct_tokens
from headrace.protocol.cluster import ReplicaStatus, Report
from headrace.protocol.tally import Tally

_ESTIMATE_LASTS_S = 0.25

News = Literal["taken", "ended", "dropped"]  # fields of Report


class Contact(NamedTuple):
    """What a replica's peers can ask of it."""

    address: str = ""
    least_prefill_tokens: int = 0  # above 0, it is a prefill replica


ALONE = Contact()


class Reading(NamedTuple):
    status: dict[str, Any]  # fields of ReplicaStatus
    counts: dict[str, int]  # of the tally
    changes: dict[bytes, bool]  # blocks stored or evicted since the last one
    changes_below: dict[str, dict[bytes, bool]]  # the same, of host memory
    contexts: list[str] | None  # with these it is whole, and the changes have every block


class Gauge:
    """Reads the engine after each step, on its thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.wants_whole = False
        self._waiting_tokens, self._estimate_due = 0, 0.0

    def read(self) -> Reading:
        engine, waiting = self._engine, self._engine.scheduler.waiting
        used_tokens, kept_tokens = engine.cache.usage()
        unread, waiting_tokens = (
            int(np.maximum(engine.slots.gap - 1, 0).sum()),
            self._estimate_waiting_tokens(),
        )
        status = {
            "running": len(engine.slots.sequences),
            "queued": len(waiting),
            "pending_tokens": unread + sum(len(sequence.token_ids) - 1 for sequence in waiting),
            "waiting_tokens": waiting_tokens,
            "unread_tokens": unread + waiting_tokens,
            "kv_used_tokens": used_tokens,
            "kv_kept_tokens": kept_tokens,
            "contexts": len(engine.cache.contexts),
            "prompt_tokens_per_s": round(engine.pacer.tokens_per_s),
            "draft_tokens": engine.speculator.num_drafted,
        }
        counts = {
            "preemptions": engine.scheduler.num_preemptions,
            "drafts": engine.speculator.num_drafted,
            "accepted": engine.speculator.num_accepted,
        }
        is_whole, self.wants_whole = self.wants_whole, False
        contexts = engine.cache.contexts.keys() if is_whole else None
        return Reading(
            status,
            counts,
            engine.cache.take_changes(is_whole),
            engine.tiers.take_host_changes(is_whole),
            contexts,
        )

    def _estimate_waiting_tokens(self) -> int:
        """It walks every context, so it is not done in each step."""
        waiting, running = self._engine.scheduler.waiting, self._engine.slots.sequences.values()
        if not waiting:
            return 0
        if time.monotonic() >= self._estimate_due:
            hashes = Sequence.block_hashes
            self._waiting_tokens = distinct_tokens(map(hashes, waiting), map(hashes, running))
            self._estimate_due = time.monotonic() + _ESTIMATE_LASTS_S
        return self._waiting_tokens


class Reporter:
    """Belongs to the output thread."""

    def __init__(
        self,
        engine: Engine,
        replica_id: str,
        node: str,
        model: str,
        contact: Contact,
        images_encoded: Callable[[], int],
    ) -> None:
        self.replica_id, self._info, backend = replica_id, engine.runner.info, engine.runner.backend
        self._status = ReplicaStatus(
            id=replica_id,
            node=node,
            pid=os.getpid(),
            backend=backend.name,
            variant=backend.variant,
            dtype=engine.runner.quantize or backend.dtype,
            threads=engine.config.threads,
            kv_cache_tokens=engine.cache.capacity,
            max_num_seqs=engine.runner.num_slots,
            model=model,
            role="prefill" if contact.least_prefill_tokens else "decode",
        )
        self._contact, self._tiers = contact, engine.tiers
        self.facts: dict[str, Any] = {}  # more fields of the status, which any thread may replace
        self.tally, self._tally_due, self._images_encoded = Tally(), 0.0, images_encoded
        self._load: dict[str, Any] = {}
        self._changes_below: dict[str, dict[bytes, bool]] = {}
        self.adopted: deque[str] = deque()  # contexts, from any thread
        self._changes: dict[bytes, bool] = {}
        self._contexts: list[str] | None = None
        self._number = -1
        self.news: deque[tuple[News, str, int]] = deque()  # of a stream and its turn, from any thread

    def note(self, load: Reading) -> None:
        self._load = load.status
        self.tally.update(load.counts)
        if load.contexts is None:
            self._changes |= load.changes
            self._note_below(load.changes_below)
        else:
            self._changes, self._changes_below, self._contexts = (
                load.changes,
                load.changes_below,
                load.contexts,
            )

    def take(self, draining: int) -> Report:
        changes, below, contexts = self._changes, self._changes_below, self._contexts
        self._changes, self._changes_below, self._contexts, self._number = {}, {}, None, self._number + 1
        below |= self._tiers.take_disk_changes(is_whole=contexts is not None)
        if is_due := time.monotonic() >= self._tally_due:
            self._tally_due = time.monotonic() + 1
            self.tally.update(self._tiers.meter.counts())
        load = self._load | {
            name: int(self.tally.get(name, 0)) for name in ("prompt_tokens", "cached_tokens")
        }
        news: dict[News, dict[str, int]] = {"taken": {}, "ended": {}, "dropped": {}}
        while self.news:
            kind, stream_id, turn = self.news.popleft()
            news[kind][stream_id] = turn
        now: dict[str, Any] = (
            load | self.facts | {"draining": draining, "images_encoded": self._images_encoded()}
        )
        now["tier_tokens_per_s"] = self._tiers.tokens_per_s()
        return Report(
            replace(self._status, **now),
            self._info,
            stored=_in_hex(changes, stored=True),
            evicted=_in_hex(changes, stored=False),
            number=self._number,
            contexts=contexts,
            tally=dict(self.tally) if is_due else None,
            taken=news["taken"],
            ended=news["ended"],
            dropped=news["dropped"],
            stored_below={tier: _in_hex(own, stored=True) for tier, own in below.items()},
            evicted_below={tier: _in_hex(own, stored=False) for tier, own in below.items()},
            adopted=[self.adopted.popleft() for _ in range(len(self.adopted))],
            address=self._contact.address,
            least_prefill_tokens=self._contact.least_prefill_tokens,
        )

    def _note_below(self, changes_below: dict[str, dict[bytes, bool]]) -> None:
        for tier, changes in changes_below.items():
            self._changes_below.setdefault(tier, {}).update(changes)


def _in_hex(changes: dict[bytes, bool], stored: bool) -> list[str]:
    return [block_hash.hex() for block_hash, is_stored in changes.items() if is_stored == stored]
