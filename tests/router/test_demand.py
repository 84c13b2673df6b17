import math
from dataclasses import replace

import pytest

from headrace.protocol.cluster import ReplicaStatus, make_tickets
from headrace.router.demand import demand
from headrace.router.roster import Roster
from headrace.router.waiting import Entry, Queue
from tests.router.rig import report
from tests.serving import make_spec

IDLE = ReplicaStatus("a", "n", 1, "cpu", "v", "d", 1, kv_cache_tokens=100_000, prompt_tokens_per_s=1000)


@pytest.mark.parametrize(
    ("load", "num_open", "backlog_tokens", "wanted"),
    [
        ({}, 0, 0, 0),
        ({"kv_used_tokens": 1000}, 8, 0, 1),
        ({}, 20, 0, 3),
        ({"unread_tokens": 6000}, 5, 0, 3),
        ({}, 5, 18_000, 4),
        ({}, 1, 18_000, 1),
        ({"kv_used_tokens": 90_000}, 5, 0, 3),
        ({"kv_used_tokens": 70_000, "waiting_tokens": 20_000}, 5, 0, 3),
    ],
    ids=["idle", "light", "slots", "prefill", "backlog", "one long prompt", "cache", "waiting for blocks"],
)
def test_each_pressure_asks_for_replicas(load, num_open, backlog_tokens, wanted):
    assert math.ceil(demand([replace(IDLE, **load)] * 2, num_open, backlog_tokens, 10)) == wanted


def test_capacity_is_what_each_replica_reports():
    serving = {"small", "large"}
    roster = Roster(10, serving.__contains__)
    roster.update(report("small", max_num_seqs=64))
    roster.update(report("large", max_num_seqs=256))
    assert [member.view.capacity for member in roster.ready()] == [64, 256]
    assert roster.max_num_seqs("") == 160
    serving.clear()
    roster.age(0)
    assert roster.max_num_seqs("") == 256


def test_the_backlog_counts_a_shared_prefix_once():
    queue = Queue()
    for ticket in make_tickets([make_spec(prompt_ids=[1] * 2048 + [own] * 256) for own in (2, 2, 3)]):
        queue.add(Entry(ticket))
    assert queue.num_tokens == 2048 + 2 * 256


def test_a_long_backlog_is_estimated_from_a_sample():
    queue = Queue()
    for ticket in make_tickets([make_spec(prompt_ids=[1] * 256 + [own] * 128) for own in range(2, 502)]):
        queue.add(Entry(ticket))
    assert queue.num_tokens == 256 + 500 * 128
