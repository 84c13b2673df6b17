"""What the router does unasked: follows reports, leads or stands by, holds leases and moves stuck streams."""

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
_MODEL_PATIENCE_S = 5.0  # for a replica with a stream's weights, while there are others
_ACQUITTAL_TOKENS = 16
_MOST_ASKED = 8  # for a whole report at once: Redis would cut the subscriber off for many more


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
        self.leader = router_id  # for all it knows
        self._adoption, self._start_replica = Adoption(dispatcher, store), start_replica
        self._asked: set[str] = set()  # for a whole report, since the last beat
        self._unserved: Counter[str] = Counter()  # beats, by fingerprint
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
                member = self._dispatcher.hear(report)
        if not (report and member):
            if not self._dispatcher.tally.get("unreadable"):
                logger.warning("A replica's report cannot be read, and is skipped: %r", message[:200])
            return self._dispatcher.tally.add("unreadable")
        if not member.is_stale:
            self._asked.discard(report.status.id)
        elif report.status.id not in self._asked and len(self._asked) < _MOST_ASKED:
            self._asked.add(report.status.id)
            self._dispatcher.tasks.spawn(self._ask_for_all(report.status.id))

    async def _lease_older_records(self) -> None:
        with suppress(UnavailableError):
            await self._store.lease_older_records()

    async def _ask_for_all(self, replica_id: str) -> None:
        with suppress(UnavailableError):
            await self._store.order([replica_id], Order("report"))

    async def _beat(self, renews: bool) -> None:
        """Nothing ages while Redis does not answer."""
        dispatcher, roster = self._dispatcher, self._roster
        self.leader = await self._store.lead(self._cluster_id, self._id, LEAD_MS)
        self._asked.clear()
        roster.age(self._beat_s)
        for member in roster.hung():
            dispatcher.recall(member, blame=True)
        for member in roster.drained():
            dispatcher.recall(member, blame=False)
        dispatcher.links.repeat_untaken()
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
        await self._acquit()

    def _fail_unserved(self) -> None:
        dispatcher, roster = self._dispatcher, self._roster
        unserved = [name for name, queue in dispatcher.queues.items() if queue and not roster.serves(name)]
        self._unserved = Counter({name: self._unserved[name] + 1 for name in unserved})
        for name, num_beats in self._unserved.items():
            if not (places := roster.places[dispatcher.queues[name].model]):
                self._start_replica(dispatcher.queues[name].model)
            if places and num_beats * self._beat_s > min(_MODEL_PATIENCE_S, self._patience_s):
                fault = "model_changed", "It was submitted to another model."
            elif roster.lacks_weights(dispatcher.queues[name].model):
                fault = "model_changed", "No replica can read the model's present weights. Update them again."
            elif num_beats * self._beat_s > self._patience_s:
                fault = "unavailable", "No replica has come back to run it."
            else:
                continue
            for entry in list(dispatcher.queues[name]):
                dispatcher.fail(entry, *fault)

    async def _acquit(self) -> None:
        """A stream that kills replicas does so again from where it was. One that gets on is not it."""
        for entry, turn in [(each, each.turn) for each in self._dispatcher.suspects]:
            num_tokens = await self._store.num_tokens(entry.ticket.stream_id)
            if entry.turn != turn or entry not in self._dispatcher.suspects:
                continue
            if entry.tokens_at_start is None:
                entry.tokens_at_start = num_tokens
            elif num_tokens >= entry.tokens_at_start + _ACQUITTAL_TOKENS:
                self._dispatcher.acquit(entry)
