from collections import Counter
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from headrace.protocol.blocks import hash_blocks
from headrace.protocol.cluster import Ticket
from headrace.router.policy import STREAM_COST, UNCACHED_WEIGHT, Policy
from headrace.router.view import ReplicaView


def ticket(ids, key=""):
    return Ticket("s", len(ids), hash_blocks(b"", list(ids)), key)


def replicas(count=2, capacity=64):
    return [ReplicaView(str(number), capacity) for number in range(count)]


def place(policy, views, stream):
    replica = policy.choose(stream, views)
    policy.open(stream, replica)
    return replica


def test_a_key_waits_for_its_full_home_until_recomputing_costs_less():
    policy, views, stream = Policy(), replicas(capacity=1), ticket(range(1000), "alice")
    home = place(policy, views, stream)
    home.pending_tokens = 0
    assert policy.choose(stream, views, waited_s=1) is None
    other = policy.choose(stream, views, waited_s=10)
    assert policy.open(stream, other) is home
    assert (home.num_keys, other.num_keys) == (0, 1)


def test_a_key_leaves_a_long_backlog_or_a_home_that_is_gone():
    policy, views, stream = Policy(), replicas(), ticket(range(1000), "alice")
    home = place(policy, views, stream)
    home.pending_tokens = 3000
    assert policy.choose(stream, views) is home
    assert policy.choose(stream, views[1:]) is views[1]
    home.pending_tokens = 9000
    assert policy.choose(stream, views) is views[1]


@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9000), st.integers(0, 4)), min_size=1, max_size=9)
)
def test_the_search_finds_the_cheapest_replica_that_has_room(states):
    stream, views = ticket(range(650)), replicas(len(states), capacity=4)
    costs = {}
    for view, (depth, view.pending_tokens, view.num_open) in zip(views, states, strict=True):
        view.cached.update(stream.block_hashes[:depth])
        if view.num_open < 4:
            costs[view] = view.pending_tokens + STREAM_COST * view.num_open - UNCACHED_WEIGHT * 16 * depth
    assert costs.get(Policy().choose(stream, views)) == min(costs.values(), default=None)


def test_bulk_work_waits_for_the_replica_that_has_its_prefix_but_not_for_ever():
    policy, views, bulk = Policy(), replicas(), replace(ticket(range(2048)), priority=1)
    while policy.choose(bulk, views):
        place(policy, views, bulk)
    assert [view.num_open for view in views] == [48, 0]
    assert policy.choose(bulk, views, waited_s=60) is views[1]


def test_bulk_work_leaves_places_free():
    policy, views, bulk = Policy(), replicas(1), Ticket("s", 3, [], priority=1)
    while policy.choose(bulk, views):
        place(policy, views, bulk)
    assert views[0].num_open == 48
    assert policy.choose(Ticket("s", 3, []), views) is views[0]


def test_keys_that_come_one_at_a_time_spread_despite_a_shared_prefix():
    policy, views = Policy(), replicas(3)
    for key in "abcdef":
        stream = ticket(range(512), key)
        replica = place(policy, views, stream)
        replica.cached.update(stream.block_hashes)
        replica.close(stream)
    assert [view.num_keys for view in views] == [2, 2, 2]


def test_without_a_key_the_longest_prefix_wins_and_else_the_lighter_load():
    policy, views = Policy(), replicas()
    views[0].cached.update(ticket(range(32)).block_hashes)
    views[1].cached.update(ticket(range(400)).block_hashes)
    assert place(policy, views, ticket(range(500))) is views[1]
    assert place(policy, views, ticket(range(7, 500))) is views[0]


def test_a_hot_prefix_stays_together_until_load_outweighs_it():
    policy, views = Policy(), replicas()
    placed = [place(policy, views, ticket(range(1024))).id for _ in range(24)]
    assert len(set(placed[:4])) == 1
    assert min(Counter(placed).values()) >= 8 and len(set(placed)) == 2


def test_a_system_prompt_reaches_every_replica_even_at_a_light_load():
    policy, views = Policy(), replicas(3)
    for number in range(1, 100):
        stream = ticket([*range(256), *[number] * 256])
        replica = place(policy, views, stream)
        replica.cached.update(stream.block_hashes)
        replica.close(stream)
        replica.pending_tokens = 0
    assert min(view.placed_tokens for view in views) > 0.9 * max(view.placed_tokens for view in views)


def test_memory_is_bounded():
    policy, views = Policy(max_keys=10), replicas()
    for number in range(100):
        stream = ticket(range(number, number + 64), str(number))
        place(policy, views, stream).close(stream)
    assert sum(view.num_keys for view in views) == 10
    assert not any(view.expected or view.num_open for view in views)


def test_one_request_cannot_take_every_place():
    policy, views = Policy(), replicas(1)
    large = Ticket("s", 3, [], request_id="large")
    while policy.choose(large, views):
        place(policy, views, large)
    assert views[0].num_open == 56
    assert policy.choose(Ticket("s", 3, [], request_id="small"), views) is views[0]
    views[0].close(large)
    assert policy.choose(large, views) is views[0]
