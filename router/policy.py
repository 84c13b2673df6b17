"""The routing policy: which replica a stream goes to. Start at `Policy.choose`.

It has no clock and no I/O, so a simulator can drive it. Its words:

- Costs and loads are in prompt tokens.
- A mask is a set of replicas, as an integer with a bit for each. So no step visits every replica.
- A depth is the length of a cached prefix, in blocks.
- A context's home is the replica that ran its last turn.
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
from headrace.router.sources import LOCAL_PREFILL, PrefillPlan, Sources
from headrace.router.view import ReplicaView

# A token that is computed again counts several times, because it also delays the replica's other
# streams and evicts what they might have reused.
UNCACHED_WEIGHT = 16
MOVE_WEIGHT = 8  # the same weight for a context that moves. It is lower, since later turns reuse the copy
MOVE_COST = 256  # added to every such move
ADAPTER_COST = 8 * STREAM_COST  # of loading an adapter, which may also evict another
MAX_CANDIDATES = 12  # replicas that one search compares with the holder of the longest prefix


class Policy:
    """Routes among the replicas of one model, by cached prefix, context key and load."""

    def __init__(self, max_keys: int = 100_000, block_size: int = BLOCK_SIZE) -> None:
        self._pool, self._index, self.adapters = Pool(), PrefixIndex(), AdapterIndex()
        self.sources = Sources(self._pool, self._index, block_size)
        self._homes: OrderedDict[str, ReplicaView] = OrderedDict()  # by context, least recent first
        # How much work each cached prefix has attracted: the uncached tokens that were sent to its holders
        # since it was last copied to another replica. The key is the prefix's last checkpoint.
        self._attracted_tokens: OrderedDict[bytes, int] = OrderedDict()
        self._max_keys, self._block_size = max_keys, block_size

    def add(self, view: ReplicaView) -> None:
        """Starts routing to a replica."""
        self._pool.enroll(view)
        self._pool.active |= view.bit

    def remove(self, view: ReplicaView) -> None:
        """Stops routing to a replica for now. Its blocks and its open streams stay in the index."""
        self._pool.active &= ~view.bit

    def drop(self, view: ReplicaView) -> None:
        """Forgets a replica for good. `close` may still be called for its streams."""
        self._index.drop(view)
        self.adapters.drop(view)
        self.sources.set_roles(view, serves_blocks=False, prefills=False)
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
        """Applies a replica's report.

        If `is_whole`, `stored` lists all its blocks. A speed of 0 is unknown.
        """
        self._pool.enroll(view)
        view.capacity, view.pending_tokens = capacity, max(pending_tokens, 0)
        view.tokens_per_s = tokens_per_s or view.tokens_per_s
        self._pool.refresh(view)
        if stored or evicted or is_whole:
            self._index.update(view, stored, evicted, is_whole)

    def update_below(
        self, view: ReplicaView, tier: str, stored: list[bytes], evicted: list[bytes], is_whole: bool
    ) -> None:
        """Applies the changes to a replica's host memory or disk, as `update` does for its device."""
        self._index.update_below(view, tier, stored, evicted, is_whole)

    def has_room(self, is_bulk: bool) -> bool:
        """Whether any replica has a free slot for such a stream."""
        return bool(self._pool.with_room(is_bulk))

    def choose(self, ticket: Ticket, waited_s: float = 0) -> ReplicaView | None:
        """Returns the replica for a stream, or None if it has to wait. Changes nothing: `open` does."""
        pool = self._pool
        if not (free := pool.with_room_for(ticket)):
            return None
        if not ticket.context:
            return self._by_prefix(ticket, pool.active, free, waited_s)
        home = self._homes.get(ticket.context)
        if home is not None and home.bit & pool.active:
            return self._stay_or_move(ticket, home, free, waited_s)
        # A new context. Its later turns will follow it, so balance counts for more than this turn's prefix.
        least_loaded = pool.by_load.lowest(self._with_adapter(ticket, free))
        lightest = pool.by_keys.lowest(least_loaded)
        return self._by_prefix(ticket, lightest, lightest, waited_s)

    def plan_prefill(
        self, ticket: Ticket, view: ReplicaView, previous: ReplicaView | None = None
    ) -> PrefillPlan:
        """Chooses where a stream on `view` gets its prompt's blocks. `previous` has run it so far."""
        return self.sources.choose(ticket, view, previous)

    def outcome(self, ticket: Ticket, view: ReplicaView) -> str:
        """Names the kind of placement that this would be, for the metrics."""
        if home := self._homes.get(ticket.context):
            return "home" if home is view else "moved"
        hashes = ticket.block_hashes
        return "prefix" if hashes and self._index.holders(hashes, 1) & view.bit else "cold"

    def open(
        self, ticket: Ticket, view: ReplicaView, plan: PrefillPlan = LOCAL_PREFILL
    ) -> ReplicaView | None:
        """Records a stream as placed on `view`. Returns its context's old home, if the context has moved."""
        self._pool.enroll(view)
        depth = self._index.depth(ticket.block_hashes, view.bit)
        uncached = max(ticket.num_tokens - max(depth, plan.depth) * self._block_size, 0)
        self._index.open(view, ticket.block_hashes)
        self._count_attracted(ticket.block_hashes, depth, uncached)
        self.adapters.count(view, ticket.adapter, 1)
        view.count(ticket, 1)
        view.placed_tokens += uncached
        (plan.prefiller or view).pending_tokens += uncached
        if plan.prefiller:
            self._index.open(plan.prefiller, ticket.block_hashes)
            self._pool.refresh(plan.prefiller)
        self._pool.refresh(view)
        if not ticket.context:
            return None
        if self._homes.get(ticket.context) is view:
            self._homes.move_to_end(ticket.context)
            return None
        previous = self.forget(ticket.context)
        self.remember([ticket.context], view)
        return previous

    def close(self, ticket: Ticket, view: ReplicaView, plan: PrefillPlan = LOCAL_PREFILL) -> None:
        """Records that a stream has left `view`. Pass the arguments that `open` had."""
        if plan.prefiller:
            self._index.close(plan.prefiller, ticket.block_hashes)
        self._index.close(view, ticket.block_hashes)
        self.adapters.count(view, ticket.adapter, -1)
        view.count(ticket, -1)
        self._pool.refresh(view)

    def clear_poison_score(self, ticket: Ticket, view: ReplicaView) -> None:
        """Takes an open stream's score off its replica. `close` must then get a ticket with no score."""
        view.poison_score -= ticket.poison_score
        self._pool.refresh(view)

    def remember(self, contexts: Iterable[str], view: ReplicaView) -> None:
        """Makes `view` the home of each of these contexts that has none."""
        for context in contexts:
            if context not in self._homes:
                self._homes[context] = view
                view.num_keys += 1
        self._pool.by_keys.set(view.bit, view.num_keys)
        while len(self._homes) > self._max_keys:
            self.forget(next(iter(self._homes)))

    def rehome(self, contexts: list[str], view: ReplicaView) -> None:
        """Moves contexts that a draining replica has handed to `view`, unless they have an active home."""
        for context in contexts:
            if (home := self._homes.get(context)) and not home.bit & self._pool.active:
                self.forget(context)
        self.remember(contexts, view)

    def forget(self, context: str) -> ReplicaView | None:
        """Forgets a context's home, and returns it."""
        if home := self._homes.pop(context, None):
            home.num_keys -= 1
            self._pool.by_keys.set(home.bit, home.num_keys)
        return home

    def _with_adapter(self, ticket: Ticket, free: int) -> int:
        """Narrows `free` to the replicas with the stream's adapter, unless those are much busier."""
        if not ticket.adapter or not (holders := self.adapters.holders(ticket.adapter) & free):
            return free
        loads = self._pool.by_load
        least_load = loads.value(self._pool.lowest(loads, free).bit)
        least_holder_load = loads.value(self._pool.lowest(loads, holders).bit)
        return holders if least_holder_load <= least_load + ADAPTER_COST else free

    def _count_attracted(self, hashes: list[bytes], depth: int, uncached: int) -> None:
        """Credits a stream's uncached tokens to the prefix that it hit.

        Prefixes that it copies start over.
        """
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
        """Keeps a stream on `home`, unless waiting there costs more than moving its prefix elsewhere.

        Returns None to wait for a full home. How long that will take is unknown, so the wait so far stands in
        for it.
        """
        has_room, hashes = home.bit & free, ticket.block_hashes
        depth = self._index.depth(hashes, home.bit)
        wait = home.pending_tokens + (0 if has_room else waited_s * home.tokens_per_s)
        wait += self.sources.load_cost(home, hashes, depth)
        block_cost = MOVE_WEIGHT * self.sources.pull_cost(hashes, depth) * self._block_size
        other = self._cheapest(hashes, depth, block_cost, self._pool.by_backlog, free, wait - MOVE_COST)
        return other or (home if has_room else None)

    def _by_prefix(self, ticket: Ticket, among: int, free: int, waited_s: float) -> ReplicaView | None:
        """Chooses from the mask `among` by cached prefix and load. `free` is the part of it with room."""
        pool, index, hashes = self._pool, self._index, ticket.block_hashes
        depth = index.depth(hashes, among)
        if not depth:
            return pool.lowest(pool.by_load, self._with_adapter(ticket, free))
        # A prefix that has attracted enough work is worth another copy. Otherwise a common system prompt
        # would leave the other replicas' caches unused.
        attracted_tokens = self._attracted_tokens.get(last_checkpoint(hashes, depth), 0)
        if attracted_tokens > UNCACHED_WEIGHT * depth * self._block_size:
            return pool.lowest(pool.by_load, free)
        holders = index.holders(hashes, depth) & among
        free_holders = holders & free
        holder = pool.lowest(pool.by_load, free_holders or holders)
        if free_holders == free and not self.sources.load_cost(holder, hashes, depth):
            return holder  # every free replica has the prefix, as with a system prompt
        if ticket.is_bulk and not holder.bit & free:  # a bulk stream can wait for its prefix
            return self._stay_or_move(ticket, holder, free, waited_s)
        # Streams that share a prefix also share the cost of another copy, so a hot prefix spreads.
        sharers = 1 if ticket.is_bulk else index.num_sharers(holder, hashes, depth) + 1
        weight = max(UNCACHED_WEIGHT / sharers, 1)
        block_cost = weight * self.sources.pull_cost(hashes, depth) * self._block_size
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
        """Returns the candidate with the lowest cost, or None if no cost is below `limit`.

        A replica's cost is its load, plus `block_cost` for each of the first `depth` blocks that it lacks,
        plus the cost of loading those that it holds in host memory or on disk.

        The search starts with the holders of the longest prefix, then tries the others by rising load.
        """
        pool, index, best = self._pool, self._index, None
        if not candidates or limit <= 0:
            return None
        longest = index.depth(hashes, candidates, at_most=depth)
        holders = index.holders(hashes, longest) & candidates if longest else candidates
        for in_tier in index.holders_by_tier(hashes, longest, holders):
            view = pool.lowest(loads, in_tier)
            cost = loads.value(view.bit) + block_cost * (depth - longest)
            if cost < limit:
                cost += self.sources.load_cost(view, hashes, longest)
            if cost < limit:
                best, limit = view, cost
        candidates &= ~holders

        for _ in range(MAX_CANDIDATES):
            if not candidates:
                break
            view = pool.lowest(loads, candidates)
            if (load := loads.value(view.bit)) >= limit:
                break
            held = index.depth(hashes, view.bit, at_most=longest)
            cost = load + block_cost * (depth - held)
            if cost < limit:
                cost += self.sources.load_cost(view, hashes, held)
            if cost < limit:
                best, limit = view, cost
            # The rest have at least this load, so only those that hold `needed` blocks can be cheaper.
            most_missing = math.ceil((limit - load) / block_cost) - 1
            needed = max(depth - most_missing, held + 1)
            if needed >= longest:
                break
            candidates &= index.holders(hashes, needed) & ~view.bit
        return best


class RoundRobin(Policy):
    """Takes the replicas in turn. It is the baseline that `Policy` is measured against."""

    _last_bit = 0

    def choose(self, ticket: Ticket, waited_s: float = 0) -> ReplicaView | None:
        free = self._pool.with_room_for(ticket)
        later = free & -(self._last_bit << 1)  # the bits above the last one
        return self._pool.first(later or free) if free else None

    def plan_prefill(
        self, ticket: Ticket, view: ReplicaView, previous: ReplicaView | None = None
    ) -> PrefillPlan:
        return PrefillPlan(prefiller=super().plan_prefill(ticket, view).prefiller)

    def open(
        self, ticket: Ticket, view: ReplicaView, plan: PrefillPlan = LOCAL_PREFILL
    ) -> ReplicaView | None:
        previous = super().open(ticket, view, plan)
        self._last_bit = view.bit
        return previous
