"""Other routers' rules, as their documentation gives them, behind the interface of ours."""

from collections import Counter, defaultdict
from operator import attrgetter

from headrace.protocol.blocks import BLOCK_SIZE
from headrace.protocol.cluster import Ticket
from headrace.router.policy import Policy, RoundRobin
from headrace.router.sources import LOCAL_PREFILL, PrefillPlan
from headrace.router.view import ReplicaView


class Scanning(Policy):
    """Looks at every replica. The simulator's are never full, and never leave."""

    def __init__(self, block_size: int = BLOCK_SIZE) -> None:
        super().__init__(block_size=block_size)
        self._views: list[ReplicaView] = []

    def add(self, view: ReplicaView) -> None:
        super().add(view)
        self._views.append(view)

    def _depth(self, ticket: Ticket, view: ReplicaView) -> int:
        return self._index.depth(ticket.block_hashes, view.bit)

    def _fewest_streams(self) -> ReplicaView:
        return min(self._views, key=attrgetter("num_open", "placed_tokens"))

    def _best_match(self, ticket: Ticket, least_share: float) -> ReplicaView:
        best = max(self._views, key=lambda each: (self._depth(ticket, each), -each.num_open))
        is_enough = self._depth(ticket, best) > least_share * len(ticket.block_hashes)
        return best if is_enough else self._fewest_streams()


class LeastLoaded(Policy):
    def choose(self, ticket: Ticket, waited_s: float = 0) -> ReplicaView:
        return self._pool.lowest(self._pool.by_backlog, self._pool.active)


class Hashing(Scanning):
    """Two blocks name a conversation, since the first may be a system prompt."""

    def choose(self, ticket: Ticket, waited_s: float = 0) -> ReplicaView:
        name = tuple(int.from_bytes(each, "little", signed=True) for each in ticket.block_hashes[:2])
        return self._views[hash(name) % len(self._views)]


class Dynamo(Scanning):
    """The fewest blocks left to prefill, plus the blocks of open streams."""

    def __init__(self, block_size: int = BLOCK_SIZE) -> None:
        super().__init__(block_size)
        self._open_blocks: defaultdict[ReplicaView, Counter[bytes]] = defaultdict(Counter)

    def choose(self, ticket: Ticket, waited_s: float = 0) -> ReplicaView:
        def cost(each: ReplicaView) -> tuple[float, int]:
            prefill = each.pending_tokens / self._block_size - self._depth(ticket, each)
            return prefill + len(self._open_blocks[each]), each.placed_tokens

        return min(self._views, key=cost)

    def open(
        self, ticket: Ticket, view: ReplicaView, plan: PrefillPlan = LOCAL_PREFILL
    ) -> ReplicaView | None:
        self._open_blocks[view].update(ticket.block_hashes)
        return super().open(ticket, view, plan)

    def close(self, ticket: Ticket, view: ReplicaView, plan: PrefillPlan = LOCAL_PREFILL) -> None:
        self._open_blocks[view] -= Counter(ticket.block_hashes)
        super().close(ticket, view, plan)


class SGLang(Scanning):
    def choose(self, ticket: Ticket, waited_s: float = 0) -> ReplicaView:
        loads = [each.num_open for each in self._views]
        if max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads):
            return self._fewest_streams()
        return self._best_match(ticket, 0.3)


class RayServe(Scanning):
    def choose(self, ticket: Ticket, waited_s: float = 0) -> ReplicaView:
        return self._best_match(ticket, 0.1)


RULES: dict[str, type[Policy]] = {
    "headrace": Policy,
    "headrace-keys": Policy,
    "round-robin": RoundRobin,
    "least-loaded": LeastLoaded,
    "hashing": Hashing,
    "dynamo": Dynamo,
    "sglang": SGLang,
    "ray-serve": RayServe,
}
