from collections import Counter

from headrace.protocol.blocks import hash_blocks
from headrace.protocol.cluster import Ticket
from headrace.router.policy import Policy, ReplicaView


def ticket(ids, key=""):
    return Ticket("s", len(ids), hash_blocks(b"", list(ids)), key)


def replicas(count=2, capacity=64):
    return [ReplicaView(str(number), capacity) for number in range(count)]


def place(policy, views, stream):
    replica = policy.choose(stream, views)
    policy.open(stream, replica)
    return replica


def test_a_key_stays_home_and_waits_there_until_home_is_gone():
    policy, views, stream = Policy(), replicas(capacity=2), ticket(range(40), "alice")
    home = place(policy, views, stream)
    assert place(policy, views, stream) is home
    assert policy.choose(stream, views) is None
    views.remove(home)
    assert place(policy, views, stream) is views[0]
    assert (home.num_keys, views[0].num_keys) == (0, 1)


def test_keys_that_come_one_at_a_time_spread_despite_a_shared_prefix():
    policy, views = Policy(), replicas(3)
    for key in "abcdef":
        stream = ticket(range(512), key)
        replica = place(policy, views, stream)
        replica.cached.update(stream.block_hashes)
        policy.close(stream, replica)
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


def test_memory_is_bounded():
    policy, views = Policy(max_keys=10), replicas()
    for number in range(100):
        stream = ticket(range(number, number + 64), str(number))
        policy.close(stream, place(policy, views, stream))
    assert sum(view.num_keys for view in views) == 10
    assert not any(view.expected or view.num_open for view in views)


def test_one_request_cannot_take_every_place():
    policy, views = Policy(), replicas(1)
    large = Ticket("s", 3, [], request_id="large")
    while policy.choose(large, views):
        place(policy, views, large)
    assert views[0].num_open == 56
    assert policy.choose(Ticket("s", 3, [], request_id="small"), views) is views[0]
    policy.close(large, views[0])
    assert policy.choose(large, views) is views[0]
