"""Gathers what a replica tells the router. Only the engine's thread may look at the engine."""

import os
import time
from dataclasses import replace

from headrace.engine.engine import Engine
from headrace.engine.sequence import Sequence
from headrace.protocol.blocks import BLOCK_SIZE, distinct_tokens
from headrace.protocol.cluster import ReplicaStatus, Report
from headrace.protocol.tally import Tally


class Reporter:
    """Call each method with the publisher's lock held."""

    def __init__(self, engine: Engine, replica_id: str, node: str) -> None:
        self._engine, backend = engine, engine.runner.backend
        self._status = ReplicaStatus(
            id=replica_id,
            node=node,
            pid=os.getpid(),
            backend=backend.name,
            variant=backend.variant,
            dtype=backend.dtype,
            threads=engine.config.threads,
            kv_cache_tokens=engine.pool.num_blocks * BLOCK_SIZE,
        )
        self.tally, self._tally_due = Tally(), 0.0
        self._load: dict[str, int] = {}
        self._changes: dict[bytes, bool] = {}
        self._contexts: list[str] | None = None
        self._number = -1

    def note(self) -> None:
        """From the engine's thread."""
        engine = self._engine
        self._changes |= engine.pool.take_changes()
        self.tally.update(
            preemptions=engine.scheduler.num_preemptions,
            drafts=engine.speculator.num_drafted,
            accepted=engine.speculator.num_accepted,
        )
        running, waiting = engine.scheduler.running, engine.scheduler.waiting
        hashes = Sequence.block_hashes
        waiting_tokens = distinct_tokens(map(hashes, waiting), map(hashes, running)) if waiting else 0
        self._load = {
            "running": len(running),
            "queued": len(waiting),
            "pending_tokens": sum(sequence.gap - 1 for sequence in engine.sequences.values()),
            "waiting_tokens": waiting_tokens,
            "unread_tokens": waiting_tokens + sum(sequence.gap - 1 for sequence in running),
            "prompt_tokens": int(self.tally.get("prompt_tokens", 0)),
            "cached_tokens": int(self.tally.get("cached_tokens", 0)),
            "kv_used_tokens": (engine.pool.num_blocks - engine.pool.num_free) * BLOCK_SIZE,
            "kv_kept_tokens": engine.pool.num_kept * BLOCK_SIZE,
            "contexts": len(engine.contexts),
            "prompt_tokens_per_s": round(engine.pacer.tokens_per_s),
            "draft_tokens": engine.speculator.num_drafted,
        }

    def note_all(self) -> None:
        """From the engine's thread. Makes the next report whole."""
        self.note()
        self._changes = dict.fromkeys(self._engine.pool.hashes(), True)
        self._contexts = self._engine.contexts.keys()

    def take(self, **load: int) -> Report:
        changes, contexts = self._changes, self._contexts
        self._changes, self._contexts, self._number = {}, None, self._number + 1
        if is_due := time.monotonic() >= self._tally_due:
            self._tally_due = time.monotonic() + 1
        return Report(
            replace(self._status, **self._load, **load),  # type: ignore[arg-type]
            self._engine.runner.info,
            stored=[block_hash.hex() for block_hash, stored in changes.items() if stored],
            evicted=[block_hash.hex() for block_hash, stored in changes.items() if not stored],
            number=self._number,
            contexts=contexts,
            tally=dict(self.tally) if is_due else None,
        )
