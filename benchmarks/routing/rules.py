"""Other routers' rules, as their documentation gives them, behind the interface of ours."""

from collections import Counter
from operator import attrgetter

from headrace.protocol.cluster import Ticket
from headrace.router.policy import Policy, RoundRobin
from headrace.router.view import ReplicaView

Replicas = list[ReplicaView]


def _fewest_streams(replicas: Replicas) -> ReplicaView:
    return min(replicas, key=attrgetter("num_open", "placed_tokens"))


def _best_match(ticket: Ticket, replicas: Replicas, least_share: float) -> ReplicaView:
    hashes = ticket.block_hashes
    best = max(replicas, key=lambda each: (each.depth(hashes), -each.num_open))
    return best if best.depth(hashes) > least_share * len(hashes) else _fewest_streams(replicas)


class LeastLoaded(Policy):
    def choose(self, ticket: Ticket, replicas: Replicas, waited_s: float = 0) -> ReplicaView:
        return min(replicas, key=attrgetter("pending_tokens", "placed_tokens"))


class Hashing(Policy):
    """Two blocks name a conversation, since the first may be a system prompt."""

    def choose(self, ticket: Ticket, replicas: Replicas, waited_s: float = 0) -> ReplicaView:
        return replicas[hash(tuple(ticket.block_hashes[:2])) % len(replicas)]


class Dynamo(Policy):
    """The fewest blocks left to prefill, plus the blocks of open streams."""

    def choose(self, ticket: Ticket, replicas: Replicas, waited_s: float = 0) -> ReplicaView:
        def cost(each: ReplicaView) -> tuple[float, int]:
            prefill = each.pending_tokens / self._block_size - each.depth(ticket.block_hashes)
            return prefill + len(each.expected), each.placed_tokens

        return min(replicas, key=cost)


class SGLang(Policy):
    def choose(self, ticket: Ticket, replicas: Replicas, waited_s: float = 0) -> ReplicaView:
        loads = Counter(each.num_open for each in replicas)
        if max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads):
            return _fewest_streams(replicas)
        return _best_match(ticket, replicas, 0.3)


class RayServe(Policy):
    def choose(self, ticket: Ticket, replicas: Replicas, waited_s: float = 0) -> ReplicaView:
        return _best_match(ticket, replicas, 0.1)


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
