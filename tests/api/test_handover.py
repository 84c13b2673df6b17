"""On Ray: scaling down and redeploying compute nothing again."""

import asyncio
import tempfile
from pathlib import Path

import pytest

from benchmarks.chaos.site import run_site
from benchmarks.chaos.storage import run_storage
from benchmarks.chaos.transfers import tier_counts
from benchmarks.toy_model import save_byte_model
from tests.engine.driving import random_ids

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

FIELDS = {"seed": 1, "ignore_eos": True}
CONTEXTS = [
    {"prompt": random_ids(330, seed), "context_key": f"user {seed}" * (seed % 2) or None} for seed in range(8)
]


async def test_contexts_and_streams_outlive_their_replicas():
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        run_storage(folder := Path(folder), False) as storage,
    ):
        async with run_site(folder, storage, model=str(save_byte_model(folder / "model"))) as site:

            async def ask():
                results = await asyncio.gather(
                    *(site.client.generate(**each, **FIELDS, max_tokens=4) for each in CONTEXTS)
                )
                return [(each.token_ids, each.usage.cached_tokens) for each in results]

            async def stream(seed, **pace):
                return await site.client.generate(random_ids(330, seed), **FIELDS, max_tokens=400, **pace)

            cached = [(token_ids, 320) for token_ids, _ in await ask()]
            paced = [asyncio.create_task(stream(seed, min_token_interval_ms=50)) for seed in range(10, 14)]
            await site.state(lambda state: all(each["draining"] for each in state["replicas"]))
            await site.order(["scale", 1])
            for seed, result in enumerate(await asyncio.gather(*paced), 10):
                assert result.token_ids == (await stream(seed)).token_ids
            assert any(each.result().usage.cached_tokens == 330 for each in paced), "none has moved"
            await site.order(["scale", 2])
            await site.order(["await_running"])
            assert await ask() == cached

            old = {each["id"] for each in (await site.state())["replicas"]}
            await site.order(["redeploy"])
            await site.state(lambda state: len({each["id"] for each in state["replicas"]} - old) == 2)
            assert await ask() == cached
            assert (await tier_counts(site))["hit_tokens", "peer"] >= 320 * len(CONTEXTS)
