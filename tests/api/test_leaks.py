import asyncio

import httpx
import redis

from benchmarks.toy_model import save_toy_model
from headrace.deploy.cluster import run_cluster
from headrace.settings import Settings
from tests.serving import eventually, is_idle


async def call(url, count):
    """Every other caller leaves after the first bytes."""

    async def caller(number):
        body = {"prompt": "Hi", "stream": True, "ignore_eos": True, "max_tokens": 7000 if number % 2 else 3}
        async with places, http.stream("POST", "/v1/completions", json=body) as reply:
            assert reply.status_code == 200
            await (anext(reply.aiter_bytes()) if number % 2 else reply.aread())

    places = asyncio.Semaphore(25)
    async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as http:
        await asyncio.gather(*map(caller, range(count)))


def test_redis_returns_to_its_baseline_after_abandoned_streams(tmp_path):
    with run_cluster(Settings(model=str(save_toy_model(tmp_path)), port=0, stream_ttl_s=10)) as cluster:
        store = redis.Redis(unix_socket_path=str(cluster.redis_socket))
        before = store.info()
        asyncio.run(call(cluster.url, 500))
        eventually(lambda: is_idle(cluster.client) and not store.keys())
        assert not store.pubsub_channels("headrace:*")
        after = store.info()
    assert after["connected_clients"] <= before["connected_clients"] + 3 * 8  # each actor's pool has filled
    assert after["used_memory"] < before["used_memory"] + (2 << 20)
