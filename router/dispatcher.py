"""The router's core: queues streams, assigns them to replicas, and retries them when a replica is lost.

A stream goes through `submit`, `_dispatch` and `_place`, and leaves in `on_report` when it has ended.
"""

import asyncio
import math
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from headrace.protocol.cluster import Order, Report, Ticket
from headrace.protocol.errors import InvalidRequestError, NotFoundError, QueueFullError, UnavailableError
from headrace.protocol.tally import Tally
from headrace.router.counts import Counts
from headrace.router.fairness import choose_preemptions
from headrace.router.links import Links, Watch
from headrace.router.policy import Policy
from headrace.router.roster import Member, Roster
from headrace.router.tasks import Tasks
from headrace.router.tracing import trace_placement
from headrace.router.view import MAX_POISON_SCORE
from headrace.router.waiting import Entry, Misses, Queue
from headrace.streams.store import Store

# A poison request crashes each replica that runs it, and the other streams of that batch fail with it. To
# tell them apart, a retried stream gets a score, and the scores on one replica add up to MAX_POISON_SCORE
# at most. So no other scored stream shares a replica with one that makes its last attempt.
_POISON_SCORE_BY_FAILURES = {0: 0, 1: 0, 2: 1, 3: MAX_POISON_SCORE}
MAX_ATTEMPTS = len(_POISON_SCORE_BY_FAILURES)
_FAIR_WAIT_S = 0.5  # how long a stream waits for a free slot before it may preempt another tenant's


class Dispatcher:
    def __init__(self, store: Store, roster: Roster, watch: Watch, max_queued: int) -> None:
        self.roster, self.tasks, self.tally = roster, Tasks(), Tally()
        self.links = Links(store, self.tasks, watch, self._on_replica_lost)
        self.open: dict[str, Entry] = {}
        self.queues: defaultdict[str, Queue] = defaultdict(Queue)  # by fingerprint
        self.possibly_poison: set[Entry] = set()  # the placed streams that have a poison score
        self.ended: list[str] = []  # ids of ended streams, whose leases are still to be removed
        self.counts: defaultdict[str, Counts] = defaultdict(Counts)  # by model
        self._store, self._max_queued = store, max_queued
        self._is_dispatch_due, self._not_before = False, 0.0

    @property
    def num_queued(self) -> int:
        return len(self.open) - sum(each.running.total() for each in self.counts.values())

    def submit(self, tickets: list[Ticket]) -> None:
        """Queues the streams of one request, or raises. Submitting them again starts nothing twice."""
        fresh = [ticket for ticket in tickets if ticket.stream_id not in self.open]
        if len(fresh) == len(tickets):
            self._check_queue_limit(tickets)
        for ticket in fresh:
            if home := self.roster.members.get(ticket.home):
                home.policy.remember([ticket.context], home.view)
            self.admit(Entry(ticket))

    def admit(self, entry: Entry, member: Member | None = None) -> None:
        """Starts tracking a stream, and queues it.

        An adopted stream stays on `member`, which is running it.
        """
        ticket = entry.ticket
        self.open[ticket.stream_id] = entry
        self.counts[ticket.model].count(ticket, 1)
        if math.isfinite(ticket.deadline):
            self.tasks.spawn(self._time_out(entry))
        if member:
            self._place(entry, member)
        else:
            self._enqueue(entry)

    def withdraw(self, stream_ids: list[str]) -> None:
        """Removes cancelled streams from the queue. A replica reports those that it was running."""
        for entry in filter(None, map(self.open.get, stream_ids)):
            if self.queues[entry.ticket.fingerprint].remove(entry):
                self._forget(entry, has_ended=True)

    async def release(self, context: str) -> None:
        """Forgets a context's home replica, and has every replica stop keeping its blocks."""
        for policy in self.roster.policies.values():
            policy.forget(context)
        await self._store.order(list(self.roster.members), Order("release", context))

    def on_report(self, report: Report) -> Member:
        """Applies a replica's report: its load, its blocks, and the streams it took, ended or dropped."""
        member = self.roster.update(report)
        for turns in (report.taken, report.ended, report.dropped):
            for stream_id, turn in turns.items():
                entry = member.entries.get(stream_id)
                if entry is None or turn < entry.turn:  # about an earlier assignment
                    continue
                self.links.stop_resending(entry)
                is_adopted_by_another_router = turn > entry.turn
                if turns is not report.taken or is_adopted_by_another_router:
                    self._unplace(entry, member)
                    self._forget(entry, has_ended=turns is report.ended)
                    if entry.ticket.poison_score:
                        self._reset_sibling_scores(entry)
        if report.contexts is not None:  # a whole report: the router or the replica has missed a message
            self.links.resend_all(member)
        self.dispatch_soon()
        return member

    def requeue_all(self, member: Member, is_failure: bool) -> None:
        """Queues a replica's streams again. `is_failure` counts this against their attempts.

        The replica need not be told: once another has claimed a stream, Redis refuses its writes.
        """
        self.links.stop_watching(member)
        self.tally.add("moves", len(member.entries))
        for entry in reversed(list(member.entries.values())):
            self._unplace(entry, member)
            self._retry(entry, is_failure)
        self.dispatch_soon()

    def share_fairly(self) -> None:
        """While slots are short, preempts streams of the tenants that hold the most, for those that wait."""
        for fingerprint, queue in list(self.queues.items()):
            policy = self.roster.policies.get(fingerprint)
            if not queue or not policy or policy.has_room(is_bulk=True):
                continue
            waiting = queue.by_tenant()
            if policy.has_room(is_bulk=False):  # only bulk streams are short of slots
                waiting = {tenant: (e for e in each if e.ticket.is_bulk) for tenant, each in waiting.items()}
            num_running = self.counts[queue.model].running
            fewest_running = min(num_running[tenant] for tenant in waiting)
            if max(num_running.values(), default=0) < fewest_running + 2:
                continue
            members = [each for each in self.roster.ready() if each.policy is policy]
            running = (entry for each in members for entry in each.entries.values())
            for waiter, victim in choose_preemptions(waiting, running, time.monotonic() - _FAIR_WAIT_S):
                if self.links.is_acknowledged(victim):
                    self._preempt(waiter, victim, queue)

    def merge_queues(self) -> None:
        """Moves streams that are queued under an alias of a fingerprint to that fingerprint's queue.

        Such streams were adopted before any replica had reported its aliases.
        """
        for alias in [name for name in self.queues if self.roster.fingerprints.get(name, name) != name]:
            for entry in reversed(list(self.queues.pop(alias))):
                self._enqueue(entry, first=True)

    def clear_poison_score(self, entry: Entry) -> None:
        """Resets the failures of a running stream that has proved harmless."""
        member = self.roster.members[entry.replica or ""]
        member.policy.clear_poison_score(entry.ticket, member.view)
        entry.ticket, entry.failures = replace(entry.ticket, poison_score=0), 0
        self.possibly_poison.discard(entry)
        self._reset_sibling_scores(entry)

    def fail(self, entry: Entry, code: str, message: str) -> None:
        """Ends a stream with an error. The stream must not be on a replica."""
        self.queues[entry.ticket.fingerprint].remove(entry)
        self.tasks.spawn(self._fail(entry, code, message))

    def dispatch_soon(self) -> None:
        """Schedules a pass over the queues. Calls that come before it runs share that pass."""
        if not self._is_dispatch_due and any(self.queues.values()):
            self._is_dispatch_due = True
            asyncio.get_running_loop().call_later(max(self._not_before - time.monotonic(), 0), self._dispatch)

    def _dispatch(self) -> None:
        self._is_dispatch_due, began = False, time.monotonic()
        for fingerprint, queue in list(self.queues.items()):
            policy = self.roster.policies.get(fingerprint)
            if policy and not self._place_from(queue, policy, began):
                # Back off, so that passes over streams that must wait take about a fifth of the time.
                elapsed = time.monotonic() - began
                self._not_before = time.monotonic() + min(4 * elapsed, 0.02)

    def _place_from(self, queue: Queue, policy: Policy, now: float) -> bool:
        """Places queued streams while there is room. Returns False if one that it tried has to wait."""
        with_bulk, placed = policy.has_room(is_bulk=True), []
        misses = Misses()
        entries = queue.in_order(self.counts[queue.model].running, with_bulk, misses.given_up)
        while policy.has_room(with_bulk) and (entry := next(entries, None)):
            if misses.has_similar(entry.ticket):
                continue
            if view := policy.choose(entry.ticket, now - entry.since):
                self._place(entry, self.roster.members[view.id])
                queue.served(entry)
                placed.append(entry)
            else:
                misses.add(entry.ticket)
        for entry in placed:
            queue.remove(entry)
        if with_bulk and not policy.has_room(is_bulk=True):  # other streams may still fit
            return self._place_from(queue, policy, now)
        return not misses

    def _check_queue_limit(self, tickets: list[Ticket]) -> None:
        """Raises if the request cannot be queued.

        Each tenant has one limit for bulk streams and one for others, so none can get another refused.
        """
        first, roster = tickets[0], self.roster
        if not roster.num_slots[first.model]:
            roster.ready()  # counts the slots again, in case Serve has added a replica
        num_slots = roster.num_slots[first.model]
        if not (num_slots or first.may_wait):
            raise UnavailableError("No replica is ready.")
        room = (num_slots or int(roster.max_num_seqs(first.model))) + self._max_queued
        count = len(tickets)
        if count > room:
            raise InvalidRequestError(f"The request has {count} streams; this cluster holds {room}.", "n")
        num_open = self.counts[first.model].open[first.tenant, first.is_bulk]
        if num_open + count > room:
            raise QueueFullError(
                f"The queue has no room for {count} more: {num_open} streams are open, "
                f"and --max-queued-streams is {self._max_queued}."
            )
        if num_slots and not roster.serves(first.fingerprint):
            raise UnavailableError("The model has just changed. Try again.", code="model_changed")

    def _forget(self, entry: Entry, has_ended: bool) -> None:
        """Stops tracking a stream. If it is still open in Redis, its lease runs out and it is adopted."""
        del self.open[entry.ticket.stream_id]
        self.counts[entry.ticket.model].count(entry.ticket, -1)
        if has_ended:
            self.ended.append(entry.ticket.stream_id)

    def _place(self, entry: Entry, member: Member) -> None:
        """Assigns a stream to a replica, with a new turn."""
        ticket, policy = entry.ticket, member.policy
        outcome = policy.outcome(ticket, member.view)
        self.tally.add(f"routed {outcome}")
        trace_placement(entry, member.view.id, outcome)
        entry.prefill_plan = policy.plan_prefill(ticket, member.view, entry.previous)
        if old_home := policy.open(ticket, member.view, entry.prefill_plan):
            self.tasks.spawn(self._release_context(old_home.id, ticket.context))
        # The turn comes from the clock, so that it is also above any that a dead router had sent.
        entry.turn = max(entry.turn + 1, time.time_ns() // 1000)
        entry.replica, entry.tokens_at_start = member.view.id, None
        member.entries[ticket.stream_id] = entry
        self.counts[ticket.model].running[ticket.tenant] += 1
        if ticket.poison_score:
            self.possibly_poison.add(entry)
        self.links.assign(member, entry)

    def _unplace(self, entry: Entry, member: Member) -> None:
        del member.entries[entry.ticket.stream_id]
        member.policy.close(entry.ticket, member.view, entry.prefill_plan)
        entry.replica, entry.queued_at = None, time.monotonic()
        if self.links.is_acknowledged(entry):  # or else it never began there
            entry.previous = member.view
        self.counts[entry.ticket.model].running[entry.ticket.tenant] -= 1
        self.possibly_poison.discard(entry)
        self.links.stop_resending(entry)

    def _enqueue(self, entry: Entry, first: bool = False) -> None:
        name = entry.ticket.fingerprint
        if (fingerprint := self.roster.fingerprints.get(name, name)) != name:
            entry.ticket = replace(entry.ticket, fingerprint=fingerprint)
        self.queues[fingerprint].add(entry, first)
        self.dispatch_soon()

    def _preempt(self, waiter: Entry, victim: Entry, queue: Queue) -> None:
        """Pauses `victim` and gives its slot to `waiter`, which the policy might keep waiting for another."""
        member = self.roster.members[victim.replica or ""]
        self._unplace(victim, member)
        self.links.pause(member, victim)
        self.tally.add("pauses")
        self._enqueue(victim, first=True)
        queue.remove(waiter)
        self._place(waiter, member)

    def _on_replica_lost(self, member: Member, has_failed: bool) -> None:
        self.roster.suspend(member)
        self.requeue_all(member, is_failure=has_failed)

    def _retry(self, entry: Entry, is_failure: bool) -> None:
        """Puts a stream back at the head of the queue, or fails it after MAX_ATTEMPTS.

        Its queued siblings get the same score or error. Otherwise a poison request with `n` choices would
        crash `n` times as many replicas.
        """
        entries = [entry]
        if is_failure:
            entry.failures += 1
            entries += self.queues[entry.ticket.fingerprint].siblings(entry)
        if entry.failures >= MAX_ATTEMPTS:
            for each in entries:
                self.fail(each, "replica_failed", f"{MAX_ATTEMPTS} replicas failed while running it.")
            return
        score = _POISON_SCORE_BY_FAILURES[entry.failures]
        for each in entries:
            if each.ticket.poison_score < score:
                each.ticket = replace(each.ticket, poison_score=score)
        self._enqueue(entry, first=True)

    def _reset_sibling_scores(self, entry: Entry) -> None:
        """Takes back the score that queued siblings got from this stream's failures."""
        for each in self.queues[entry.ticket.fingerprint].siblings(entry):
            each.ticket = replace(each.ticket, poison_score=_POISON_SCORE_BY_FAILURES[each.failures])

    async def _fail(self, entry: Entry, code: str, message: str) -> None:
        while True:
            with suppress(UnavailableError):
                with suppress(NotFoundError):
                    await self._store.fail(entry.ticket.stream_id, code, message)
                return self._forget(entry, has_ended=True)
            await asyncio.sleep(1)

    async def _release_context(self, replica_id: str, context: str) -> None:
        with suppress(UnavailableError):  # then the context expires by itself
            await self._store.order([replica_id], Order("release", context))

    async def _time_out(self, entry: Entry) -> None:
        """Ends the stream if it is in the queue after its deadline. A replica ends its own."""
        ticket = entry.ticket
        while self.open.get(ticket.stream_id) is entry:
            await asyncio.sleep(min(max(ticket.deadline - time.time(), 0.05), 5))
            is_late = time.time() >= ticket.deadline and self.open.get(ticket.stream_id) is entry
            if is_late and self.queues[ticket.fingerprint].remove(entry):
                self._forget(entry, has_ended=False)
                with suppress(UnavailableError, NotFoundError):
                    await self._store.cancel(ticket.stream_id, "timeout")
