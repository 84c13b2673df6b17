"""Admits streams, places them, and takes them back when they end or their replica is lost."""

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
from headrace.router.fairness import choose_swaps
from headrace.router.links import Links, Watch
from headrace.router.policy import Policy
from headrace.router.roster import Member, Roster
from headrace.router.tasks import Tasks
from headrace.router.tracing import trace_placement
from headrace.router.view import MOST_SUSPICION
from headrace.router.waiting import Entry, Misses, Queue
from headrace.streams.store import Store

# By the replicas that have failed under a stream. From the second on, such streams run in ever smaller
# company, so that one which kills its replicas makes its last attempt apart from its batch mates.
_SUSPICION = (0, 0, 1, MOST_SUSPICION)
MAX_ATTEMPTS = len(_SUSPICION)
_FAIR_WAIT_S = 0.5  # for a place to come free by itself, before another tenant must give one up


class Dispatcher:
    def __init__(self, store: Store, roster: Roster, watch: Watch, max_queued: int) -> None:
        self.roster, self.tasks, self.tally = roster, Tasks(), Tally()
        self.links = Links(store, self.tasks, watch, self._lose)
        self.open: dict[str, Entry] = {}
        self.queues: defaultdict[str, Queue] = defaultdict(Queue)  # by fingerprint
        self.suspects: set[Entry] = set()  # of those that are placed
        self.ended: list[str] = []  # whose leases are still to be removed
        self.counts: defaultdict[str, Counts] = defaultdict(Counts)  # by model
        self._store, self._max_queued = store, max_queued
        self._is_due, self._not_before = False, 0.0

    @property
    def num_queued(self) -> int:
        return len(self.open) - sum(each.running.total() for each in self.counts.values())

    def submit(self, tickets: list[Ticket]) -> None:
        """One request's, whose streams are stored. Submitting them again starts nothing twice."""
        fresh = [ticket for ticket in tickets if ticket.stream_id not in self.open]
        if len(fresh) == len(tickets):
            self._check_room(tickets)
        for ticket in fresh:
            if home := self.roster.members.get(ticket.home):
                home.policy.remember([ticket.context], home.view)
            self.admit(Entry(ticket))

    def admit(self, entry: Entry, member: Member | None = None) -> None:
        """`member` may be running it already."""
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
        """Frees the places of streams that were cancelled while queued."""
        for entry in filter(None, map(self.open.get, stream_ids)):
            if self.queues[entry.ticket.fingerprint].remove(entry):
                self._forget(entry, has_ended=True)

    async def release(self, context: str) -> None:
        for policy in self.roster.policies.values():
            policy.forget(context)
        await self._store.order(list(self.roster.members), Order("release", context))

    def hear(self, report: Report) -> Member:
        member = self.roster.update(report)
        for news in (report.taken, report.ended, report.dropped):
            for stream_id, turn in news.items():
                if (entry := member.entries.get(stream_id)) is None or turn < entry.turn:
                    continue
                self.links.settle(entry)
                if news is not report.taken or turn > entry.turn:  # another router has adopted it
                    self._unplace(entry, member)
                    self._forget(entry, has_ended=news is report.ended)
                    if entry.ticket.suspicion:
                        self._clear_twins(entry)
        if report.contexts is not None:  # one of the two has missed a message
            self.links.repeat_all(member)
        self.dispatch_soon()
        return member

    def recall(self, member: Member, blame: bool) -> None:
        """Moves its streams. Their next replica fences it off."""
        self.links.hang_up(member)
        self.tally.add("moves", len(member.entries))
        for entry in reversed(list(member.entries.values())):
            self._unplace(entry, member)
            self._retry(entry, blame)
        self.dispatch_soon()

    def share_fairly(self) -> None:
        for fingerprint, queue in list(self.queues.items()):
            policy = self.roster.policies.get(fingerprint)
            if not queue or not policy or policy.has_room(is_bulk=True):
                continue
            waiting = queue.by_tenant()
            if policy.has_room(is_bulk=False):  # only bulk streams are short of places
                waiting = {tenant: (e for e in each if e.ticket.is_bulk) for tenant, each in waiting.items()}
            num_running = self.counts[queue.model].running
            if max(num_running.values(), default=0) < min(map(num_running.__getitem__, waiting)) + 2:
                continue
            members = [each for each in self.roster.ready() if each.policy is policy]
            running = (entry for each in members for entry in each.entries.values())
            for claimant, victim in choose_swaps(waiting, running, time.monotonic() - _FAIR_WAIT_S):
                if self.links.is_settled(victim):
                    self._swap(claimant, victim, queue)

    def merge_queues(self) -> None:
        """For streams that were adopted before any replica had said what their fingerprint stands for."""
        for alias in [name for name in self.queues if self.roster.fingerprints.get(name, name) != name]:
            for entry in reversed(list(self.queues.pop(alias))):
                self._enqueue(entry, first=True)

    def acquit(self, entry: Entry) -> None:
        member = self.roster.members[entry.replica or ""]
        member.policy.acquit(entry.ticket, member.view)
        entry.ticket, entry.failures = replace(entry.ticket, suspicion=0), 0
        self.suspects.discard(entry)
        self._clear_twins(entry)

    def fail(self, entry: Entry, code: str, message: str) -> None:
        """One that is not placed."""
        self.queues[entry.ticket.fingerprint].remove(entry)
        self.tasks.spawn(self._fail(entry, code, message))

    def dispatch_soon(self) -> None:
        """Once for all that happens meanwhile."""
        if not self._is_due and any(self.queues.values()):
            self._is_due = True
            asyncio.get_running_loop().call_later(max(self._not_before - time.monotonic(), 0), self._dispatch)

    def _dispatch(self) -> None:
        self._is_due, began = False, time.monotonic()
        for fingerprint, queue in list(self.queues.items()):
            if (policy := self.roster.policies.get(fingerprint)) and not self._place_from(
                queue, policy, began
            ):
                # Those that found no place will be tried again, but not in over a fifth of the time.
                self._not_before = time.monotonic() + min(4 * (time.monotonic() - began), 0.02)

    def _place_from(self, queue: Queue, policy: Policy, now: float) -> bool:
        """Whether each stream that it tried found a place."""
        with_bulk, placed = policy.has_room(is_bulk=True), []
        misses = Misses()
        turns = queue.in_turn(self.counts[queue.model].running, with_bulk, misses.given_up)
        while policy.has_room(with_bulk) and (entry := next(turns, None)):
            if misses.foretell(entry.ticket):
                continue
            if view := policy.choose(entry.ticket, now - entry.since):
                self._place(entry, self.roster.members[view.id])
                queue.served(entry)
                placed.append(entry)
            else:
                misses.add(entry.ticket)
        for entry in placed:
            queue.remove(entry)
        if with_bulk and not policy.has_room(is_bulk=True):
            return self._place_from(queue, policy, now)
        return not misses

    def _check_room(self, tickets: list[Ticket]) -> None:
        """Each tenant has one bound for bulk streams and one for others, so none gets another refused."""
        first, roster = tickets[0], self.roster
        if not roster.places[first.model]:
            roster.ready()  # which takes in Serve's news
        if not ((places := roster.places[first.model]) or first.may_wait):
            raise UnavailableError("No replica is ready.")
        room, count = (places or int(roster.max_num_seqs(first.model))) + self._max_queued, len(tickets)
        if count > room:
            raise InvalidRequestError(f"The request has {count} streams; this cluster holds {room}.", "n")
        num_open = self.counts[first.model].open[first.tenant, first.is_bulk]
        if num_open + count > room:
            raise QueueFullError(
                f"The queue has no room for {count} more: {num_open} streams are open, "
                f"and --max-queued-streams is {self._max_queued}."
            )
        if places and not roster.serves(first.fingerprint):
            raise UnavailableError("The model has just changed. Try again.", code="model_changed")

    def _forget(self, entry: Entry, has_ended: bool) -> None:
        """If it is still open, its lease runs out and it is adopted."""
        del self.open[entry.ticket.stream_id]
        self.counts[entry.ticket.model].count(entry.ticket, -1)
        if has_ended:
            self.ended.append(entry.ticket.stream_id)

    def _place(self, entry: Entry, member: Member) -> None:
        ticket, policy = entry.ticket, member.policy
        outcome = policy.outcome(ticket, member.view)
        self.tally.add(f"routed {outcome}")
        trace_placement(entry, member.view.id, outcome)
        entry.supply = policy.supply(ticket, member.view, entry.previous)
        if left := policy.open(ticket, member.view, entry.supply):
            self.tasks.spawn(self._let_go(left.id, ticket.context))
        # From the clock, so that it is also above the turns of assignments that a dead router had under way.
        entry.turn = max(entry.turn + 1, time.time_ns() // 1000)
        entry.replica, entry.tokens_at_start, member.entries[ticket.stream_id] = member.view.id, None, entry
        self.counts[ticket.model].running[ticket.tenant] += 1
        if ticket.suspicion:
            self.suspects.add(entry)
        self.links.assign(member, entry)

    def _unplace(self, entry: Entry, member: Member) -> None:
        del member.entries[entry.ticket.stream_id]
        member.policy.close(entry.ticket, member.view, entry.supply)
        entry.replica, entry.queued_at = None, time.monotonic()
        if self.links.is_settled(entry):  # or else it never began there
            entry.previous = member.view
        self.counts[entry.ticket.model].running[entry.ticket.tenant] -= 1
        self.suspects.discard(entry)
        self.links.settle(entry)

    def _enqueue(self, entry: Entry, first: bool = False) -> None:
        name = entry.ticket.fingerprint
        if (fingerprint := self.roster.fingerprints.get(name, name)) != name:
            entry.ticket = replace(entry.ticket, fingerprint=fingerprint)
        self.queues[fingerprint].add(entry, first)
        self.dispatch_soon()

    def _swap(self, claimant: Entry, victim: Entry, queue: Queue) -> None:
        """The claimant gets that very place. Left to choose, it might wait for another."""
        member = self.roster.members[victim.replica or ""]
        self._unplace(victim, member)
        self.links.pause(member, victim)
        self.tally.add("pauses")
        self._enqueue(victim, first=True)
        queue.remove(claimant)
        self._place(claimant, member)

    def _lose(self, member: Member, has_failed: bool) -> None:
        self.roster.suspend(member)
        self.recall(member, blame=has_failed)

    def _retry(self, entry: Entry, blame: bool) -> None:
        """Its twins share its fate, or a request with `n` would kill replicas `n` times as often."""
        queue = self.queues[entry.ticket.fingerprint]
        entry.failures += blame
        entries = [entry, *queue.twins(entry)] if blame else [entry]
        if entry.failures >= MAX_ATTEMPTS:
            for each in entries:
                self.fail(each, "replica_failed", f"{MAX_ATTEMPTS} replicas failed while running it.")
            return
        for each in entries:
            if each.ticket.suspicion < _SUSPICION[entry.failures]:
                each.ticket = replace(each.ticket, suspicion=_SUSPICION[entry.failures])
        self._enqueue(entry, first=True)

    def _clear_twins(self, entry: Entry) -> None:
        for each in self.queues[entry.ticket.fingerprint].twins(entry):
            each.ticket = replace(each.ticket, suspicion=_SUSPICION[each.failures])

    async def _fail(self, entry: Entry, code: str, message: str) -> None:
        while True:
            with suppress(UnavailableError):
                with suppress(NotFoundError):
                    await self._store.fail(entry.ticket.stream_id, code, message)
                return self._forget(entry, has_ended=True)
            await asyncio.sleep(1)

    async def _let_go(self, replica_id: str, context: str) -> None:
        with suppress(UnavailableError):  # then it expires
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
