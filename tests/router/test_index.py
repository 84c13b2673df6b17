"""The index, the masks and the search, against a plain scan of every replica."""

import math
import random
from dataclasses import replace

import pytest

from headrace.protocol.cluster import Ticket
from headrace.router.index import CHECKPOINTS
from headrace.router.policy import Policy
from headrace.router.pool import STREAM_COST
from headrace.router.view import ReplicaView


class Cluster:
    """Does random things to a policy, and keeps plain records of them."""

    def __init__(self, rng, count):
        self.rng, self.policy, self.prompts = rng, Policy(max_keys=5), [[]]
        for _ in range(25):
            stem = rng.choice(self.prompts)
            tail = [rng.randbytes(16) for _ in range(rng.randint(0, 30))]
            self.prompts.append(stem[: rng.randint(len(stem) // 2, len(stem))] + tail)
        self.cached, self.active, self.streams = {}, set(), []
        for _ in range(count):
            self.join()

    def ticket(self):
        rng, hashes = self.rng, self.rng.choice(self.prompts)
        return Ticket(
            "s",
            16 * len(hashes) + 3,
            hashes,
            context=rng.choice(["", "", str(rng.randrange(9))]),
            request_id=rng.choice(["", "a", "a", "a", "b"]),
            priority=rng.choice([0, 0, 1]),
            poison_score=rng.choice([0] * 8 + [1, 8]),
        )

    def join(self):
        self.cached[view := ReplicaView("r", self.rng.randint(1, 9))] = set()
        self.add(view)

    def add(self, view):
        self.policy.add(view)
        self.active.add(view)

    def remove(self, view):
        self.policy.remove(view)
        self.active.discard(view)

    def drop(self, view):
        self.policy.drop(view)
        self.active.discard(view)
        del self.cached[view]
        self.join()

    def report(self, view):
        rng, is_whole = self.rng, self.rng.random() < 0.1
        stored = rng.choice(self.prompts)[: rng.randrange(80)]
        cut = rng.choice(rng.choice(self.prompts) or [None])
        evicted = [each for hashes in self.prompts if cut in hashes for each in hashes[hashes.index(cut) :]]
        self.policy.update(view, rng.randint(0, 9), rng.randrange(4000), 0, stored, evicted, is_whole)
        self.cached[view] = ((set() if is_whole else self.cached[view]) | set(stored)) - set(evicted)

    def open(self, view):
        self.streams.append((ticket := self.ticket(), view))
        self.policy.open(ticket, view)

    def close(self, _):
        if self.streams:
            self.policy.close(*self.streams.pop(self.rng.randrange(len(self.streams))))

    def clear_poison_score(self, _):
        if self.streams:
            ticket, view = self.streams.pop()
            self.policy.clear_poison_score(ticket, view)
            self.streams.append((replace(ticket, poison_score=0), view))

    def depth(self, view, hashes):
        depths = [depth for depth, each in enumerate(hashes, 1) if each in self.cached[view]]
        for other in (ticket.block_hashes for ticket, where in self.streams if where is view):
            shared = sum(ours == theirs for ours, theirs in zip(hashes, other, strict=False))
            is_indexed = [each for each in [*CHECKPOINTS[:30], len(other)] if each <= shared]
            depths += [each for each in is_indexed if each in CHECKPOINTS or each == len(hashes)]
        return max(depths, default=0)


@pytest.mark.parametrize(("seed", "count"), [(0, 1), (1, 3), (2, 8), (3, 8), (4, 12), (5, 70)])
def test_the_index_agrees_with_a_scan(seed, count):
    rng = random.Random(seed)
    cluster = Cluster(rng, count)
    policy, pool, index = cluster.policy, cluster.policy._pool, cluster.policy._index
    weights = {
        "add": 6,
        "remove": 2,
        "drop": 1,
        "report": 12,
        "open": 14,
        "close": 11,
        "clear_poison_score": 1,
    }
    for _ in range(400):
        for action in rng.choices(list(weights), list(weights.values()), k=3):
            getattr(cluster, action)(rng.choice(list(cluster.cached)))
        ticket = cluster.ticket()
        hashes = ticket.block_hashes
        depths = {view: cluster.depth(view, hashes) for view in cluster.cached}
        assert {view: index.depth(hashes, view.bit) for view in depths} == depths
        depth = max((depths[view] for view in cluster.active), default=0)
        assert index.depth(hashes, pool.active) == depth

        free = [view for view in cluster.active if view.has_room(ticket)]
        mask = pool.with_room_for(ticket)
        assert mask == sum(view.bit for view in free)
        plain = replace(ticket, request_id="", poison_score=0)
        assert policy.has_room(ticket.is_bulk) == any(view.has_room(plain) for view in cluster.active)
        fewest_keys = min((view.num_keys for view in free), default=0)
        assert pool.by_keys.lowest(mask) == sum(view.bit for view in free if view.num_keys == fewest_keys)

        block_cost = rng.choice([16, 64, 256])
        costs = {
            view: view.pending_tokens + STREAM_COST * view.num_open + block_cost * (depth - depths[view])
            for view in free
        }
        cheapest = policy._cheapest(hashes, depth, block_cost, pool.by_load, mask, math.inf)
        assert costs.get(cheapest) == min(costs.values(), default=None)
        chosen = policy.choose(ticket, waited_s=1e6)
        assert chosen in free if free else chosen is None

    for view in list(cluster.cached):
        policy.drop(view)
    assert not len(index) and not pool._at_limit and not any(pool._refusing_score)


def test_a_long_prompt_is_placed_without_reading_most_of_its_hashes():
    class Counting(list):
        reads = 0

        def __getitem__(self, at):
            self.reads += len(range(len(self))[at]) if isinstance(at, slice) else 1
            return super().__getitem__(at)

        def __iter__(self):
            self.reads += len(self)
            return super().__iter__()

    rng, policy, view = random.Random(0), Policy(), ReplicaView("r", 8)
    hashes = [rng.randbytes(16) for _ in range(6250)]
    policy.add(view)
    policy.update(view, 8, 0, 0, hashes[:3333], [], False)
    ticket = Ticket("s", 100_000, Counting(hashes))
    policy.open(ticket, policy.choose(ticket, 0))
    policy.close(ticket, view)
    assert view.pending_tokens == 100_000 - 3333 * 16
    assert ticket.block_hashes.reads < 200


def test_blocks_that_outlive_their_parents_still_give_a_replica_with_room():
    """As the router sees them after a lost report."""
    rng, policy = random.Random(0), Policy()
    hashes, views = [rng.randbytes(16) for _ in range(50)], [ReplicaView("r", 1) for _ in range(4)]
    for view in views:
        policy.add(view)
    for _ in range(2000):
        stored = rng.sample(hashes, rng.randrange(50))
        view = rng.choice(views)
        capacity = 1 if view is views[0] else rng.randrange(2)
        policy.update(view, capacity, rng.randrange(9000), 0, stored, [], True)
        policy.forget("key")
        policy.remember(["key"], rng.choice(views))
        context = rng.choice(["", "key"])
        ticket = Ticket("s", 800, hashes[: rng.randrange(50)], context, priority=rng.randrange(2))
        assert policy.choose(ticket, waited_s=1e6).has_room(ticket)
