"""Which replica a stream goes to. No clock, no I/O: a simulator can drive it. Costs are in prompt tokens."""

import math
from collections import OrderedDict
from collections.abc import Iterable

from headrace.protocol.blocks import BLOCK_SIZE
from headrace.protocol.cluster import Ticket
from headrace.router.view import ReplicaView

# A token that is computed again counts several times, because it also delays the replica's other
# streams and evicts what they might have reused.
UNCACHED_WEIGHT = 16
STREAM_COST = 512
MOVE_WEIGHT, MOVE_COST = 8, 256  # the same for a context key, whose later turns will use the new copy


class Policy:
    def __init__(self, max_keys: int = 100_000, block_size: int = BLOCK_SIZE) -> None:
        self._homes: OrderedDict[str, ReplicaView] = OrderedDict()  # by context, least recent first
        self._drawn: OrderedDict[bytes, int] = OrderedDict()  # by a prefix's last block; see `_note_draw`
        self._max_keys, self._block_size = max_keys, block_size

    def choose(self, ticket: Ticket, replicas: list[ReplicaView], waited_s: float = 0) -> ReplicaView | None:
        """None if the stream has to wait. Changes nothing."""
        if not ticket.context:
            return self._cheapest(ticket, replicas, waited_s)
        home = self._homes.get(ticket.context)
        if home is not None and home in replicas:
            return self._stay_or_move(ticket, home, replicas, waited_s)
        # Its later turns will follow, so balance counts for more than this turn's prefix.
        loads = [
            (each.pending_tokens + STREAM_COST * each.num_open, each.num_keys)
            if each.has_room(ticket)
            else None
            for each in replicas
        ]
        least = min(filter(None, loads), default=None)
        lightest = [each for each, load in zip(replicas, loads, strict=True) if load == least]
        return self._cheapest(ticket, lightest, waited_s) if least else None

    def open(self, ticket: Ticket, replica: ReplicaView) -> ReplicaView | None:
        """Returns the replica that the stream's context has left, if it has."""
        depth = replica.depth(ticket.block_hashes)
        uncached = ticket.num_tokens - depth * self._block_size
        replica.open(ticket, uncached)
        self._note_draw(ticket.block_hashes, depth, uncached)
        if not ticket.context:
            return None
        previous = self.forget(ticket.context)
        self.remember([ticket.context], replica)
        return None if previous is replica else previous

    def outcome(self, ticket: Ticket, replica: ReplicaView) -> str:
        """What placing it there comes to, for the metrics."""
        if home := self._homes.get(ticket.context):
            return "home" if home is replica else "moved"
        return "prefix" if replica.depth(ticket.block_hashes[:1]) else "cold"

    def remember(self, contexts: Iterable[str], replica: ReplicaView) -> None:
        """Those that have a home keep it."""
        for context in contexts:
            if context not in self._homes:
                self._homes[context] = replica
                replica.num_keys += 1
        while len(self._homes) > self._max_keys:
            self._homes.popitem(last=False)[1].num_keys -= 1

    def forget(self, context: str) -> ReplicaView | None:
        if home := self._homes.pop(context, None):
            home.num_keys -= 1
        return home

    def _note_draw(self, hashes: list[bytes], depth: int, uncached: int) -> None:
        """Counts the work that each prefix has drawn to its holders, since it was last copied."""
        for copied in self._drawn.keys() & hashes[depth:]:
            del self._drawn[copied]
        if depth:
            self._drawn[hashes[depth - 1]] = self._drawn.pop(hashes[depth - 1], 0) + uncached
            if len(self._drawn) > self._max_keys:
                self._drawn.popitem(last=False)

    def _stay_or_move(
        self, ticket: Ticket, home: ReplicaView, replicas: list[ReplicaView], waited_s: float
    ) -> ReplicaView | None:
        """How long a full replica will stay full is unknown, so the wait so far stands in for it."""
        has_room, depth = home.has_room(ticket), home.depth(ticket.block_hashes)
        waiting = home.pending_tokens + (0 if has_room else waited_s * home.tokens_per_s) - MOVE_COST
        other = _best(ticket, replicas, depth, MOVE_WEIGHT * self._block_size, 0, waiting)
        return other or (home if has_room else None)

    def _cheapest(self, ticket: Ticket, replicas: list[ReplicaView], waited_s: float) -> ReplicaView | None:
        hashes, depth, holder = ticket.block_hashes, 0, None
        for replica in replicas:
            if depth < len(hashes) and replica.holds(hashes[depth]):
                depth, holder = replica.depth(hashes, depth + 1), replica
        if holder and self._drawn.get(hashes[depth - 1], 0) > UNCACHED_WEIGHT * depth * self._block_size:
            depth, holder = 0, None  # or a common system prompt would leave other replicas' caches unused
        if holder and ticket.is_bulk and not holder.has_room(ticket):  # it is in no hurry
            return self._stay_or_move(ticket, holder, replicas, waited_s)
        # Streams that share a prefix also share the cost of another copy, so a hot prefix spreads.
        sharers = holder.expected.get(hashes[depth - 1], 0) + 1 if holder and not ticket.is_bulk else 1
        block_cost = max(UNCACHED_WEIGHT / sharers, 1) * self._block_size
        return _best(ticket, [holder, *replicas] if holder else replicas, depth, block_cost, STREAM_COST)


class RoundRobin(Policy):
    """To measure against."""

    _turn = 0

    def choose(self, ticket: Ticket, replicas: list[ReplicaView], waited_s: float = 0) -> ReplicaView | None:
        free = [replica for replica in replicas if replica.has_room(ticket)]
        return free[self._turn % len(free)] if free else None

    def open(self, ticket: Ticket, replica: ReplicaView) -> ReplicaView | None:
        self._turn += 1
        return super().open(ticket, replica)


def _best(
    ticket: Ticket,
    replicas: list[ReplicaView],
    depth: int,
    block_cost: float,
    stream_cost: int,
    limit: float = math.inf,
) -> ReplicaView | None:
    """The lowest load + `block_cost` for each of the first `depth` blocks that it lacks, if below `limit`."""
    hashes, best, least = ticket.block_hashes, None, (limit, 0)
    for replica in replicas:
        load = replica.pending_tokens + stream_cost * replica.num_open
        if (load, replica.placed_tokens) >= least:
            continue
        # One lookup rules out most replicas: it shows whether they hold enough to make up for their load.
        needed = math.ceil(max(depth - (least[0] - load) / block_cost, 0))
        if (needed and not replica.holds(hashes[needed - 1])) or not replica.has_room(ticket):
            continue
        cost = load + block_cost * max(depth - replica.depth(hashes, needed), 0), replica.placed_tokens
        if cost < least:
            best, least = replica, cost
    return best
