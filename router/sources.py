"""Where a stream's prompt comes from: its replica's own tiers, a peer, or a prefill replica.

Costs are in prompt tokens, as in the policy: loading a token costs its share of the time to compute one.
"""

from typing import NamedTuple

from headrace.protocol.cluster import Route, Ticket
from headrace.router.index import PrefixIndex
from headrace.router.pool import Pool, assign
from headrace.router.view import ReplicaView

LEAST_PULLED_TOKENS = 128  # fewer are computed in the time that it takes to ask for them
UNMEASURED_COST = 0.25
_LONGEST_PREFILL_WAIT_S = 10.0  # beyond which a prompt is computed where it will decode


class PrefillPlan(NamedTuple):
    """The other replicas that help with a stream's prompt."""

    source: ReplicaView | None = None  # holds a longer prefix, whose blocks are pulled
    prefiller: ReplicaView | None = None  # a prefill replica, which computes the rest
    depth: int = 0  # of the source's prefix

    @property
    def route(self) -> Route:
        return Route(*(each.address if each else "" for each in (self.source, self.prefiller)))


LOCAL_PREFILL = PrefillPlan()  # the stream's replica does it all


class Sources:
    def __init__(self, pool: Pool, index: PrefixIndex, block_size: int) -> None:
        self._pool, self._index, self._block_size = pool, index, block_size
        self._block_servers = self._prefillers = 0  # masks
        self._pull_costs: dict[ReplicaView, float] = {}  # of the replicas that have measured theirs
        self._total_pull_cost = 0.0

    def set_roles(self, view: ReplicaView, serves_blocks: bool, prefills: bool) -> None:
        self._block_servers = assign(self._block_servers, view.bit, serves_blocks)
        self._prefillers = assign(self._prefillers, view.bit, prefills)

    def set_rates(self, view: ReplicaView, tokens_per_s: dict[str, int]) -> None:
        """Records the speed at which a replica has loaded blocks from each tier."""
        view.tier_costs = {
            tier: min(view.tokens_per_s / max(rate, 1), 1) for tier, rate in tokens_per_s.items()
        }
        self._total_pull_cost -= self._pull_costs.pop(view, 0)
        if "peer" in view.tier_costs:
            self._pull_costs[view] = view.tier_costs["peer"]
            self._total_pull_cost += self._pull_costs[view]

    def pull_cost(self, hashes: list[bytes], depth: int) -> float:
        """The mean cost of a token of a prefix that another replica holds, from near 0 up to 1.

        What that replica has yet to compute cannot be pulled, and costs 1.
        """
        num_stored = (
            min(self._index.stored_depth(hashes, self._block_servers), depth) if self._block_servers else 0
        )
        if num_stored * self._block_size < LEAST_PULLED_TOKENS:
            return 1
        measured = self._total_pull_cost / len(self._pull_costs) if self._pull_costs else UNMEASURED_COST
        return (num_stored * max(measured, 0.01) + depth - num_stored) / depth

    def load_cost(self, view: ReplicaView, hashes: list[bytes], depth: int) -> float:
        """The cost of bringing a prefix from a replica's own host memory or disk to its device."""
        cost = 0.0
        for tier, num_blocks in self._index.split_by_tier(hashes, depth, view.bit).items():
            cost += num_blocks * self._block_size * view.tier_costs.get(tier, UNMEASURED_COST)
        return cost

    def choose(self, ticket: Ticket, view: ReplicaView, previous: ReplicaView | None) -> PrefillPlan:
        """Plans the prefill of a stream on `view`.

        `previous` ran the stream before it moved. If that replica finished the prompt, it is the best source,
        since it has the output's blocks too.
        """
        if not view.bit & self._block_servers:
            return LOCAL_PREFILL
        hashes, index, source = ticket.block_hashes, self._index, None
        if previous and previous is not view and previous.bit & self._block_servers:
            num_unread = len(hashes) - index.stored_depth(hashes, previous.bit)
            if num_unread * self._block_size < LEAST_PULLED_TOKENS:
                return PrefillPlan(previous, depth=len(hashes))
        # Only reported blocks count here: all the streams that share a new prompt need its source.
        own, others = index.stored_depth(hashes, view.bit), self._block_servers & ~view.bit
        deepest = index.stored_depth(hashes, others)
        if (deepest - own) * self._block_size >= LEAST_PULLED_TOKENS:
            nearest, *_ = index.holders_by_tier(
                hashes, deepest, index.stored_holders(hashes, deepest) & others
            )
            source = self._pool.lowest(self._pool.by_load, nearest)
        num_uncached = ticket.num_tokens - (deepest if source else own) * self._block_size
        return PrefillPlan(source, self._choose_prefiller(hashes, num_uncached), deepest if source else 0)

    def _choose_prefiller(self, hashes: list[bytes], num_uncached: int) -> ReplicaView | None:
        """The prefill replica with the least backlog, unless another's cached prefix makes up for more.

        None if the prompt is short, or that replica is too busy.
        """
        if not self._prefillers:
            return None
        pool, index = self._pool, self._index
        best = pool.lowest(pool.by_backlog, self._prefillers)
        if depth := index.depth(hashes, self._prefillers):
            holder = pool.lowest(pool.by_backlog, index.holders(hashes, depth) & self._prefillers)
            if holder.pending_tokens <= best.pending_tokens + depth * self._block_size:
                best = holder
        is_too_busy = best.pending_tokens > _LONGEST_PREFILL_WAIT_S * best.tokens_per_s
        return None if is_too_busy or num_uncached < best.least_prefill_tokens else best
