import math
from dataclasses import replace

import pytest

from headrace.protocol.cluster import ReplicaStatus
from headrace.router.demand import demand

IDLE = ReplicaStatus("a", "n", 1, "cpu", "v", "d", 1, kv_cache_tokens=100_000, prompt_tokens_per_s=1000)


@pytest.mark.parametrize(
    ("load", "num_open", "backlog_tokens", "wanted"),
    [
        ({}, 0, 0, 0),
        ({"kv_used_tokens": 1000}, 8, 0, 1),
        ({}, 20, 0, 3),
        ({"pending_tokens": 6000}, 2, 0, 3),
        ({}, 2, 18_000, 4),
        ({"kv_used_tokens": 90_000}, 2, 0, 3),
        ({"kv_used_tokens": 70_000, "waiting_tokens": 20_000}, 2, 0, 3),
    ],
    ids=["idle", "light", "places", "prefill", "backlog", "cache", "waiting for blocks"],
)
def test_each_pressure_asks_for_replicas(load, num_open, backlog_tokens, wanted):
    assert math.ceil(demand([replace(IDLE, **load)] * 2, num_open, backlog_tokens, 10)) == wanted
