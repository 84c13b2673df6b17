"""A tiny hybrid that drafts with its own prediction head, on two replicas."""

import psutil
import pytest

from benchmarks.toy_model import save_byte_tokenizer
from headrace.deploy.cluster import run_cluster
from headrace.settings import Settings
from tests.engine.driving import generated, make_engine, make_sequence, random_ids, run
from tests.models.prediction_heads import save_with_head
from tests.serving import eventually

pytestmark = pytest.mark.slow


def test_a_killed_replicas_stream_has_the_same_tokens_and_its_next_turn_hits_the_cache(tmp_path):
    save_byte_tokenizer(model := save_with_head(tmp_path, "qwen3.5", agrees=True))
    run(make_engine(model), plain := make_sequence("", prompt := random_ids(50), 80, seed=3))
    request = {"seed": 3, "ignore_eos": True, "context_key": "chat"}
    with run_cluster(Settings(model=str(model), mtp=True, replicas=2, port=0)) as cluster:
        client = cluster.client
        eventually(lambda: len(client.cluster()["replicas"]) == 2)
        stream = client.stream(prompt, max_tokens=80, min_token_interval_ms=100, **request)
        next(stream)
        (first,) = eventually(
            lambda: [each for each in client.cluster()["replicas"] if each["running"] or each["draining"]]
        )
        psutil.Process(first["pid"]).kill()
        result = stream.result()
        assert result.token_ids == generated(plain) and result.replica != first["id"]
        assert client.generate([*plain.token_ids, 5], max_tokens=1, **request).usage.cached_tokens == 128
        eventually(lambda: any(each["draft_tokens"] for each in client.cluster()["replicas"]))
