"""Which replica a stream goes to. No clock, no I/O: a simulator can drive it. Costs are in prompt tokens.

Sets of replicas are masks, from the prefix index and the pool, so no step visits each replica.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable

from headrace.protocol.blocks import BLOCK_SIZE
from headrace.protocol.cluster import Ticket
from headrace.router.adapters import AdapterIndex
from headrace.router.index import PrefixIndex, checkpoints, last_checkpoint
from headrace.router.pool import STREAM_COST, Pool
from headrace.router.ranking import Ranking
from headrace.router.sources import OWN, Sources, Supply
from headrace.router.view import ReplicaView

# A token that is computed again counts several times, because it also delays the replica's other
# streams and evicts what they might have reused.
UNCACHED_WEIGHT = 16
MOVE_WEIGHT, MOVE_COST = 8, 256  # the same for a context key, whose later turns will use the new copy
ADAPTER_COST = 8 * STREAM_COST  # of loading one, which also takes another's place
MAX_CANDIDATES = 12  # that one search compares with the longest prefix's holder


class Policy:
    """For the replicas of one model."""

    def __init__(self, max_keys: int = 100_000, block_size: int = BLOCK_SIZE) -> None:
        self._pool, self._index, self.adapters = Pool(), PrefixIndex(), AdapterIndex()
        self.sources = Sources(self._pool, self._index, block_size)
        self._homes: OrderedDict[str, ReplicaView] = OrderedDict()  # by context, least recent first
        # By a prefix's last checkpoint: the uncached tokens sent to its holders since it was last copied.
        self._attracted_tokens: OrderedDict[bytes, int] = OrderedDict()
        self._max_keys, self._block_size = max_keys, block_size

    def add(self, view: ReplicaView) -> None:
        """It takes streams."""
        self._pool.enroll(view)
        self._pool.active |= view.bit

    def remove(self, view: ReplicaView) -> None:
        """It takes no streams for now. Its blocks and its open streams stay."""
        self._pool.active &= ~view.bit

    def drop(self, view: ReplicaView) -> None:
        """It is gone for good. Its streams may still be closed."""
        self._index.drop(view)
        self.adapters.drop(view)
        self.sources.set_roles(view, gives_blocks=False, prefills=False)
        self.sources.set_rates(view, {})
        self._pool.drop(view)

    def update(
        self,
        view: ReplicaView,
        capacity: int,
        pending_tokens: int,
        tokens_per_s: float,
        stored: list[bytes],
        evicted: list[bytes],
        is_whole: bool,
    ) -> None:
        """Takes in a report. A whole one has all the blocks in `stored`. A speed of 0 is unknown."""
        self._pool.enroll(view)
        view.capacity, view.pending_tokens = capacity, max(pending_tokens, 0)
        view.tokens_per_s = tokens_per_s or view.tokens_per_s
        self._pool.refresh(view)
        if stored or evicted or is_whole:
            self._index.update(view, stored, evicted, is_whole)

    def update_below(
        self, view: ReplicaView, tier: str, stored: list[bytes], evicted: list[bytes], is_whole: bool
    ) -> None:
        """The same for a tier below its device."""
        self._index.update_below(view, tier, stored, evicted, is_whole)

    def has_room(self, is_bulk: bool) -> bool:
        """On any replica."""
        return bool(self._pool.with_room(is_bulk))

    def choose(self, ticket: Ticket, waited_s: float = 0) -> ReplicaView | None:
        """None if the stream has to wait. Changes nothing."""
        pool = self._pool
        if not (free := pool.with_room_for(ticket)):
            return None
        if not ticket.context:
            return self._by_prefix(ticket, pool.active, free, waited_s)
        home = self._homes.get(ticket.context)
        if home is not None and home.bit & pool.active:
            return self._stay_or_move(ticket, home, free, waited_s)
        # Its later turns will follow, so balance counts for more than this turn's prefix.
        lightest = pool.by_keys.lowest(pool.by_load.lowest(self._with_adapter(ticket, free)))
        return self._by_prefix(ticket, lightest, lightest, waited_s)

    def supply(self, ticket: Ticket, view: ReplicaView, previous: ReplicaView | None = None) -> Supply:
        """For a stream that is about to open there. `previous` has run it so far."""
        return self.sources.choose(ticket, view, previous)

    def outcome(self, ticket: Ticket, view: ReplicaView) -> str:
        """What placing it there comes to, for the metrics."""
        if home := self._homes.get(ticket.context):
            return "home" if home is view else "moved"
        hashes = ticket.block_hashes
        return "prefix" if hashes and self._index.holders(hashes, 1) & view.bit else "cold"

    def open(self, ticket: Ticket, view: ReplicaView, supply: Supply = OWN) -> ReplicaView | None:
        """Returns the replica that the stream's context has left, if it has."""
        self._pool.enroll(view)
        depth = self._index.depth(ticket.block_hashes, view.bit)
        uncached = max(ticket.num_tokens - max(depth, supply.depth) * self._block_size, 0)
        self._index.open(view, ticket.block_hashes)
        self._count_attracted(ticket.block_hashes, depth, uncached)
        self.adapters.count(view, ticket.adapter, 1)
        view.count(ticket, 1)
        view.placed_tokens += uncached
        (supply.prefiller or view).pending_tokens += uncached
        if supply.prefiller:
            self._index.open(supply.prefiller, ticket.block_hashes)
            self._pool.refresh(supply.prefiller)
        self._pool.refresh(view)
        if not ticket.context:
            return None
        if self._homes.get(ticket.context) is view:
            self._homes.move_to_end(ticket.context)
            return None
        previous = self.forget(ticket.context)
        self.remember([ticket.context], view)
        return previous

    def close(self, ticket: Ticket, view: ReplicaView, supply: Supply = OWN) -> None:
        if supply.prefiller:
            self._index.close(supply.prefiller, ticket.block_hashes)
        self._index.close(view, ticket.block_hashes)
        self.adapters.count(view, ticket.adapter, -1)
        view.count(ticket, -1)
        self._pool.refresh(view)

    def acquit(self, ticket: Ticket, view: ReplicaView) -> None:
        """Clears an open stream of suspicion. Close it with a ticket that has none."""
        view.suspicion -= ticket.suspicion
        self._pool.refresh(view)

    def remember(self, contexts: Iterable[str], view: ReplicaView) -> None:
        """Those that have a home keep it."""
        for context in contexts:
            if context not in self._homes:
                self._homes[context] = view
                view.num_keys += 1
        self._pool.by_keys.set(view.bit, view.num_keys)
        while len(self._homes) > self._max_keys:
            self.forget(next(iter(self._homes)))

    def rehome(self, contexts: list[str], view: ReplicaView) -> None:
        """They were handed to it. One that has already moved on stays where it is."""
        for context in contexts:
            if (home := self._homes.get(context)) and not home.bit & self._pool.active:
                self.forget(context)
        self.remember(contexts, view)

    def forget(self, context: str) -> ReplicaView | None:
        if home := self._homes.pop(context, None):
            home.num_keys -= 1
            self._pool.by_keys.set(home.bit, home.num_keys)
        return home

    def _with_adapter(self, ticket: Ticket, free: int) -> int:
        """Those that hold its adapter, unless they are much busier than another. Otherwise, all."""
        if not ticket.adapter or not (holders := self.adapters.holders(ticket.adapter) & free):
            return free
        loads = self._pool.by_load
        least_of_holders, least = (
            loads.value(self._pool.lowest(loads, mask).bit) for mask in (holders, free)
        )
        return holders if least_of_holders <= least + ADAPTER_COST else free

    def _count_attracted(self, hashes: list[bytes], depth: int, uncached: int) -> None:
        attracted = self._attracted_tokens
        for copied in attracted.keys() & checkpoints(hashes, after=depth):
            del attracted[copied]
        if depth:
            prefix = last_checkpoint(hashes, depth)
            attracted[prefix] = attracted.pop(prefix, 0) + uncached
            if len(attracted) > self._max_keys:
                attracted.popitem(last=False)

    def _stay_or_move(
        self, ticket: Ticket, home: ReplicaView, free: int, waited_s: float
    ) -> ReplicaView | None:
        """How long a full replica will stay full is unknown, so the wait so far stands in for it."""
        has_room, hashes = home.bit & free, ticket.block_hashes
        depth = self._index.depth(hashes, home.bit)
        wait = home.pending_tokens + (0 if has_room else waited_s * home.tokens_per_s)
        wait += self.sources.load_cost(home, hashes, depth)
        block_cost = MOVE_WEIGHT * self.sources.pull_cost(hashes, depth) * self._block_size
        other = self._cheapest(hashes, depth, block_cost, self._pool.by_backlog, free, wait - MOVE_COST)
        return other or (home if has_room else None)

    def _by_prefix(self, ticket: Ticket, among: int, free: int, waited_s: float) -> ReplicaView | None:
        """`free` are those of `among` that have room."""
        pool, index, hashes = self._pool, self._index, ticket.block_hashes
        depth = index.depth(hashes, among)
        if not depth:
            return pool.lowest(pool.by_load, self._with_adapter(ticket, free))
        # Without this, a common system prompt would leave other replicas' caches unused.
        if (
            self._attracted_tokens.get(last_checkpoint(hashes, depth), 0)
            > UNCACHED_WEIGHT * depth * self._block_size
        ):
            return pool.lowest(pool.by_load, free)
        holders = index.holders(hashes, depth) & among
        holder = pool.lowest(pool.by_load, holders & free or holders)
        if holders & free == free and not self.sources.load_cost(holder, hashes, depth):  # a system prompt
            return holder
        if ticket.is_bulk and not holder.bit & free:  # it is in no hurry
            return self._stay_or_move(ticket, holder, free, waited_s)
        # Streams that share a prefix also share the cost of another copy, so a hot prefix spreads.
        sharers = 1 if ticket.is_bulk else index.num_sharers(holder, hashes, depth) + 1
        block_cost = (
            max(UNCACHED_WEIGHT / sharers, 1) * self.sources.pull_cost(hashes, depth) * self._block_size
        )
        return self._cheapest(hashes, depth, block_cost, pool.by_load, free)

    def _cheapest(
        self,
        hashes: list[bytes],
        depth: int,
        block_cost: float,
        loads: Ranking,
        candidates: int,
        limit: float = math.inf,
    ) -> ReplicaView | None:
        """The lowest load + `block_cost` for each of the first `depth` blocks it lacks, if below `limit`.

        A replica whose blocks lie below its device also pays for loading them.
        Starts with the longest prefix, then goes up by load. Each one that it tries rules out those that
        hold too little to make up for a higher load.
        """
        pool, index, best = self._pool, self._index, None
        if not candidates or limit <= 0:
            return None
        longest = index.depth(hashes, candidates, at_most=depth)
        holders = index.holders(hashes, longest) & candidates if longest else candidates
        for in_tier in index.holders_by_tier(hashes, longest, holders):
            view = pool.lowest(loads, in_tier)
            cost = loads.value(view.bit) + block_cost * (depth - longest)
            if cost < limit and (cost := cost + self.sources.load_cost(view, hashes, longest)) < limit:
                best, limit = view, cost
        candidates ^= holders

        for _ in range(MAX_CANDIDATES):
            if not candidates:
                break
            view = pool.lowest(loads, candidates)
            if (load := loads.value(view.bit)) >= limit:
                break
            held = index.depth(hashes, view.bit, at_most=longest)
            cost = load + block_cost * (depth - held)
            if cost < limit and (cost := cost + self.sources.load_cost(view, hashes, held)) < limit:
                best, limit = view, cost
            most_missing = math.ceil((limit - load) / block_cost) - 1
            needed = max(depth - most_missing, held + 1)
            if needed >= longest:
                break
            candidates &= index.holders(hashes, needed) & ~view.bit
        return best


class RoundRobin(Policy):
    """To measure against."""

    _last_bit = 0

    def choose(self, ticket: Ticket, waited_s: float = 0) -> ReplicaView | None:
        free = self._pool.with_room_for(ticket)
        later = free & -(self._last_bit << 1)
        return self._pool.first(later or free) if free else None

    def supply(self, ticket: Ticket, view: ReplicaView, previous: ReplicaView | None = None) -> Supply:
        return Supply(prefiller=super().supply(ticket, view).prefiller)

    def open(self, ticket: Ticket, view: ReplicaView, supply: Supply = OWN) -> ReplicaView | None:
        previous = super().open(ticket, view, supply)
        self._last_bit = view.bit
        return previous
