"""The router's background loop: reads reports, elects a leader, renews leases and moves stuck streams."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from headrace.protocol.cluster import START_PATIENCE_S, Order, Report
from headrace.protocol.errors import UnavailableError
from headrace.protocol.registry import pool_id
from headrace.router.adoption import Adoption
from headrace.router.demand import model_loads
from headrace.router.dispatcher import Dispatcher
from headrace.streams.store import Store

logger = logging.getLogger(__name__)

SETTLING_S = 1.0  # in which every replica has reported, been asked for a whole report, and sent it
LEAD_MS = 2000  # after which a standby takes over from a silent leader
_RENEWAL_S = 1.0
_MODEL_PATIENCE_S = 5.0  # how long a stream waits for its fingerprint while the replicas have another
_HARMLESS_AFTER_TOKENS = 16  # a retried stream that generates so many is no poison request
_MAX_REPORT_REQUESTS = 8  # whole reports at once: for many more, Redis would cut the subscriber off


class Supervisor:
    """`patience_s` is how long streams wait if their model has no replica. `start_replica` asks for one."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        store: Store,
        cluster_id: str,
        router_id: str,
        beat_s: float,
        patience_s: float = START_PATIENCE_S,
        start_replica: Callable[[str], None] = lambda model: None,
    ) -> None:
        self._dispatcher, self._roster, self._store = dispatcher, dispatcher.roster, store
        self._cluster_id, self._id, self._beat_s, self._patience_s = cluster_id, router_id, beat_s, patience_s
        self.leader = router_id  # until Redis names another
        self._adoption, self._start_replica = Adoption(dispatcher, store), start_replica
        self._asked: set[str] = set()  # the replicas asked for a whole report since the last beat
        self._unserved: Counter[str] = Counter()  # by fingerprint, the beats without a replica
        self._task = dispatcher.tasks.spawn(self._run())

    def check_health(self) -> None:
        if self._task.done():
            self._task.result()

    async def resign(self) -> None:
        self._task.cancel()
        with suppress(UnavailableError):
            await self._store.resign(self._cluster_id, self._id)

    async def _run(self) -> None:
        subscriber = self._store.subscriber()
        try:
            with subscriber.listen(self._store.keyspace.reports_channel(self._cluster_id), self._on_report):
                with suppress(UnavailableError):
                    self.leader = await self._store.lead(self._cluster_id, self._id, LEAD_MS)
                await asyncio.sleep(self._beat_s)
                self._dispatcher.tasks.spawn(self._lease_older_records())
                for number in count():
                    with suppress(UnavailableError):
                        await self._beat(renews=number % max(int(_RENEWAL_S / self._beat_s), 1) == 0)
                    await asyncio.sleep(self._beat_s)
        finally:
            await subscriber.close()

    def _on_report(self, message: bytes | None) -> None:
        if message is None:
            return
        member = None
        if report := Report.from_json(message):
            with suppress(ValueError, TypeError, AttributeError):  # of a field with another type
                member = self._dispatcher.on_report(report)
        if not (report and member):
            if not self._dispatcher.tally.get("unreadable"):
                logger.warning("A replica's report cannot be read, and is skipped: %r", message[:200])
            return self._dispatcher.tally.add("unreadable")
        if not member.is_stale:
            self._asked.discard(report.status.id)
        elif report.status.id not in self._asked and len(self._asked) < _MAX_REPORT_REQUESTS:
            self._asked.add(report.status.id)
            self._dispatcher.tasks.spawn(self._request_whole_report(report.status.id))

    async def _lease_older_records(self) -> None:
        with suppress(UnavailableError):
            await self._store.lease_older_records()

    async def _request_whole_report(self, replica_id: str) -> None:
        with suppress(UnavailableError):
            await self._store.order([replica_id], Order("report"))

    async def _beat(self, renews: bool) -> None:
        """One round of upkeep. It raises at once if Redis is down, so that no replica ages meanwhile."""
        dispatcher, roster = self._dispatcher, self._roster
        self.leader = await self._store.lead(self._cluster_id, self._id, LEAD_MS)
        self._asked.clear()
        roster.age(self._beat_s)
        for member in roster.hung():
            dispatcher.requeue_all(member, is_failure=True)
        for member in roster.drained():
            dispatcher.requeue_all(member, is_failure=False)
        dispatcher.links.resend_unacknowledged()
        dispatcher.merge_queues()
        dispatcher.share_fairly()
        dispatcher.dispatch_soon()
        self._fail_unserved()
        if self.leader == self._id or dispatcher.open:  # one that has lost the lead finishes its streams
            ended, dispatcher.ended = dispatcher.ended, []
            held = [*dispatcher.open, *self._adoption.underway] if renews else []
            self._adoption.begin(await self._store.lease(held, ended))
        if self.leader == self._id and renews:
            demands = {
                pool_id(self._cluster_id, key): each.demand for key, each in model_loads(dispatcher).items()
            }
            with suppress(UnavailableError):  # a full Redis refuses it
                await self._store.set_demands(demands)
        await self._clear_poison_scores()

    def _fail_unserved(self) -> None:
        """Fails the queued streams that no replica can run, once they have waited long enough."""
        dispatcher, roster = self._dispatcher, self._roster
        unserved = [name for name, queue in dispatcher.queues.items() if queue and not roster.serves(name)]
        self._unserved = Counter({name: self._unserved[name] + 1 for name in unserved})
        for name, num_beats in self._unserved.items():
            if not (num_slots := roster.num_slots[dispatcher.queues[name].model]):
                self._start_replica(dispatcher.queues[name].model)
            if num_slots and num_beats * self._beat_s > min(_MODEL_PATIENCE_S, self._patience_s):
                fault = "model_changed", "It was submitted to another model."
            elif roster.lacks_weights(dispatcher.queues[name].model):
                fault = "model_changed", "No replica can read the model's present weights. Update them again."
            elif num_beats * self._beat_s > self._patience_s:
                fault = "unavailable", "No replica has come back to run it."
            else:
                continue
            for entry in list(dispatcher.queues[name]):
                dispatcher.fail(entry, *fault)

    async def _clear_poison_scores(self) -> None:
        """Clears the retried streams that make progress. A poison request would have crashed again by now."""
        for entry, turn in [(each, each.turn) for each in self._dispatcher.possibly_poison]:
            num_tokens = await self._store.num_tokens(entry.ticket.stream_id)
            if entry.turn != turn or entry not in self._dispatcher.possibly_poison:
                continue
            if entry.tokens_at_start is None:
                entry.tokens_at_start = num_tokens
            elif num_tokens >= entry.tokens_at_start + _HARMLESS_AFTER_TOKENS:
                self._dispatcher.clear_poison_score(entry)
