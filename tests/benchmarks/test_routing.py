import json
import random

import pytest

from benchmarks.routing.rules import RULES
from benchmarks.routing.simulator import Setting, simulate, simulate_pool
from benchmarks.routing.trace import Arrival, multiply, read_trace
from benchmarks.timing import BenchmarkError


def conversations(count=900, turns=5):
    rng, arrivals = random.Random(0), []
    for number in range(count):
        time, ids = rng.uniform(0, 1200), [0]
        for _ in range(turns):
            ids = ids + [rng.getrandbits(40) + number for _ in range(rng.randint(1, 12))]
            arrivals.append(Arrival(time := time + rng.uniform(5, 40), 512 * len(ids), ids))
    return multiply(arrivals, 1)


def test_the_policy_hits_like_one_pooled_cache_and_stays_balanced():
    arrivals, setting = conversations(), Setting(cache_tokens=400 * 512)
    outcomes = {name: simulate(arrivals, rule, setting) for name, rule in RULES.items()}
    ours, pooled = outcomes["headrace"], simulate_pool(arrivals, setting)
    assert ours.hit_rate > 0.95 * pooled.hit_rate > 2 * outcomes["round-robin"].hit_rate
    assert ours.busiest < 1.1
    assert all(ours.first_token(each) <= outcomes["least-loaded"].first_token(each) for each in (50, 90))


def test_a_trace_may_have_a_byte_order_mark_and_blank_lines_and_a_bad_line_is_named(tmp_path):
    line = json.dumps({"timestamp": 1500, "input_length": 600, "hash_ids": [4, 5]})
    (path := tmp_path / "trace").write_bytes(f"\ufeff{line}\r\n\r\n".encode())
    assert read_trace(path) == [Arrival(1.5, 600, [4, 5])]
    path.write_text(f"{line}\n{{}}\n")
    with pytest.raises(BenchmarkError, match=r"line 2.*hash_ids"):
        read_trace(path)
