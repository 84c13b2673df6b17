"""Chooses the streams to preempt, so that one tenant's long streams cannot starve another tenant."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from headrace.router.waiting import Entry


def choose_preemptions(
    waiting: dict[str, Iterator[Entry]], running: Iterable[Entry], queued_before: float
) -> list[tuple[Entry, Entry]]:
    """Pairs streams that were queued before `queued_before` with the running ones whose slots they take.

    The tenant with the most slots gives up its least urgent and newest stream, for as long as a waiting
    tenant has two fewer. A bulk stream preempts only a bulk stream, and one with a poison score none.
    """
    held: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in sorted(running, key=lambda each: (each.ticket.priority, each.since)):
        held[entry.ticket.tenant].append(entry)
    num_slots = Counter({tenant: len(entries) for tenant, entries in held.items()})
    pairs = []
    fewest_first = [(num_slots[tenant], tenant) for tenant in waiting]
    heapq.heapify(fewest_first)
    while fewest_first:
        _, tenant = heapq.heappop(fewest_first)
        waiter = next((each for each in waiting[tenant] if not each.ticket.poison_score), None)
        if waiter is None or waiter.since >= queued_before:
            continue
        is_bulk = waiter.ticket.is_bulk
        preemptible = [name for name, own in held.items() if own and (own[-1].ticket.is_bulk or not is_bulk)]
        largest = max(preemptible, key=num_slots.__getitem__, default=tenant)
        if num_slots[largest] >= num_slots[tenant] + 2:
            pairs.append((waiter, held[largest].pop()))
            num_slots[largest] -= 1
            num_slots[tenant] += 1
            heapq.heappush(fewest_first, (num_slots[tenant], tenant))
    return pairs
