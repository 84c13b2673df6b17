from collections import Counter
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from headrace.protocol.blocks import hash_blocks
from headrace.protocol.cluster import Ticket
from headrace.router.policy import UNCACHED_WEIGHT, Policy, RoundRobin
from headrace.router.pool import STREAM_COST
from headrace.router.view import ReplicaView

BLANK = Ticket("s", 3, [])


def ticket(ids, key=""):
    return Ticket("s", len(ids), hash_blocks(b"", list(ids)), key)


def cluster(count=2, capacity=64, policy=None):
    policy, views = policy or Policy(), [ReplicaView(str(number), capacity) for number in range(count)]
    for view in views:
        policy.add(view)
    return policy, views


def report(policy, view, pending_tokens=0, stored=()):
    policy.update(view, view.capacity, pending_tokens, 0, list(stored), [], False)


def place(policy, stream):
    view = policy.choose(stream, 0)
    policy.open(stream, view)
    return view


def run(policy, stream):
    view = place(policy, stream)
    report(policy, view, stored=stream.block_hashes)
    policy.close(stream, view)
    return view


def fill(policy, stream):
    while policy.choose(stream, 0):
        place(policy, stream)


def test_a_key_waits_for_its_full_home_until_recomputing_costs_less():
    (policy, _), stream = cluster(capacity=1), ticket(range(1000), "alice")
    home = place(policy, stream)
    report(policy, home)
    assert policy.choose(stream, waited_s=1) is None
    other = policy.choose(stream, waited_s=10)
    assert policy.outcome(stream, other) == "moved"
    assert policy.open(stream, other) is home
    assert (home.num_keys, other.num_keys) == (0, 1)


def test_a_key_leaves_a_long_backlog_or_a_home_that_is_gone():
    (policy, views), stream = cluster(), ticket(range(1000), "alice")
    home = place(policy, stream)
    report(policy, home, 3000)
    assert policy.choose(stream, 0) is home
    policy.remove(home)
    assert policy.choose(stream, 0) is views[1]
    policy.add(home)
    assert policy.choose(stream, 0) is home
    report(policy, home, 9000)
    assert policy.choose(stream, 0) is views[1]


def test_a_new_replica_inherits_nothing_from_a_dropped_one():
    (policy, views), stream = cluster(), ticket(range(1000), "alice")
    home = place(policy, stream)
    report(policy, home, stored=stream.block_hashes)
    policy.drop(home)
    policy.add(new := ReplicaView("new", 64))
    report(policy, new, 100)
    policy.close(stream, home)
    assert policy.choose(stream, 0) is views[1]
    assert policy.outcome(ticket(range(1000)), new) == "cold"


@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9000), st.integers(0, 4)), min_size=1, max_size=9)
)
def test_the_search_finds_the_cheapest_replica_that_has_room(states):
    (policy, views), stream, costs = cluster(len(states), capacity=4), ticket(range(650)), {}
    for view, (depth, pending_tokens, num_open) in zip(views, states, strict=True):
        for _ in range(num_open):
            policy.open(BLANK, view)
        report(policy, view, pending_tokens, stream.block_hashes[:depth])
        if num_open < 4:
            costs[view] = pending_tokens + STREAM_COST * num_open - UNCACHED_WEIGHT * 16 * depth
    assert costs.get(policy.choose(stream, 0)) == min(costs.values(), default=None)


def test_the_longest_prefix_with_room_wins_among_hundreds_of_different_ones():
    (policy, views), stream = cluster(300, capacity=1), ticket(range(300 * 16))
    for depth, view in enumerate(views, 1):
        report(policy, view, depth, stream.block_hashes[:depth])
    policy.open(BLANK, views[-1])
    assert policy.choose(stream, 0) is views[-2]


def test_bulk_work_waits_for_the_replica_that_has_its_prefix_but_not_for_ever():
    (policy, views), bulk = cluster(), replace(ticket(range(2048)), priority=1)
    fill(policy, bulk)
    assert [view.num_open for view in views] == [48, 0]
    assert policy.choose(bulk, waited_s=60) is views[1]


def test_bulk_work_leaves_room():
    policy, views = cluster(1)
    fill(policy, replace(BLANK, priority=1))
    assert views[0].num_open == 48
    assert policy.has_room(is_bulk=False) and not policy.has_room(is_bulk=True)
    assert policy.choose(BLANK, 0) is views[0]


def test_keys_that_come_one_at_a_time_spread_despite_a_shared_prefix():
    policy, views = cluster(3)
    for key in "abcdef":
        run(policy, ticket(range(512), key))
    assert [view.num_keys for view in views] == [2, 2, 2]


def test_without_a_key_the_longest_prefix_wins_and_else_the_lighter_load():
    policy, views = cluster()
    report(policy, views[0], stored=ticket(range(32)).block_hashes)
    report(policy, views[1], stored=ticket(range(400)).block_hashes)
    assert place(policy, ticket(range(500))) is views[1]
    assert place(policy, ticket(range(7, 500))) is views[0]


def test_a_hot_prefix_stays_together_until_load_outweighs_it():
    policy, _ = cluster()
    placed = [place(policy, ticket(range(1024))).id for _ in range(24)]
    assert len(set(placed[:4])) == 1
    assert min(Counter(placed).values()) >= 8 and len(set(placed)) == 2


def test_a_system_prompt_reaches_every_replica_even_at_a_light_load():
    policy, views = cluster(3)
    for number in range(1, 100):
        run(policy, ticket([*range(256), *[number] * 256]))
    assert min(view.placed_tokens for view in views) > 0.9 * max(view.placed_tokens for view in views)


def test_memory_is_bounded():
    policy, views = cluster(policy=Policy(max_keys=10))
    for number in range(100):
        stream = ticket(range(number, number + 64), str(number))
        policy.close(stream, place(policy, stream))
    assert sum(view.num_keys for view in views) == 10
    assert not len(policy._index) and not any(view.num_open for view in views)


def test_one_request_cannot_fill_a_replica():
    (policy, views), large = cluster(1), replace(BLANK, request_id="large")
    fill(policy, large)
    assert views[0].num_open == 56
    assert policy.choose(replace(BLANK, request_id="small"), 0) is views[0]
    policy.close(large, views[0])
    assert policy.choose(large, 0) is views[0]


def test_round_robin_skips_replicas_that_are_full_or_removed():
    policy, views = cluster(4, capacity=2, policy=RoundRobin())
    policy.remove(views[1])
    policy.update(views[2], 1, 0, 0, [], [], False)
    assert [place(policy, BLANK).id for _ in range(5)] == list("02303")
    assert policy.choose(BLANK, 0) is None


def test_an_adapters_streams_go_to_its_holder_until_that_is_much_busier():
    (policy, views), stream = cluster(3), replace(BLANK, adapter="red")
    policy.adapters.update(views[2], ["red"])
    assert [place(policy, stream) is views[2] for _ in range(10)] == [True] * 8 + [False] * 2
    assert policy.adapters.holders("red").bit_count() == 2  # the second has it for its open streams
    policy.drop(views[2])
    assert policy.adapters.holders("red").bit_count() == 1 and not policy.adapters.holders("blue")
