"""A prefill replica follows the registry like any other."""

import httpx
import pytest

from headrace.deploy.cluster import run_cluster
from headrace.settings import Settings
from tests.manager.changing import ADMIN_KEY, PROMPT, SAMPLED, check, replicas_of
from tests.serving import eventually
from tests.tiny_models import load_with_transformers

pytestmark = pytest.mark.slow


def test_it_computes_with_a_streams_adapter_and_weights_and_sleeps(files):
    settings = Settings(
        model=str(files.first),
        served_model_name="main",
        prefill_replicas=1,
        prefill_min_tokens=32,
        lora_modules={"red": str(files.root / "red")},
        port=0,
        admin_key=ADMIN_KEY,
    )
    with run_cluster(settings) as cluster:
        client = cluster.client
        check(client.generate(PROMPT, model="red", **SAMPLED), files.peft["red"])
        check(client.generate(PROMPT, **SAMPLED), load_with_transformers(files.first))
        client.admin.sleep()
        eventually(lambda: [each["state"] for each in replicas_of(client)] == ["asleep"] * 2)
        client.admin.wake_up()
        client.admin.update_weights(files.second)
        check(result := client.generate(PROMPT, **SAMPLED), load_with_transformers(files.second))
        assert result.usage.cached_tokens == 0
        eventually(
            lambda: 'tier="prefill"} 144.0' in httpx.get(f"{cluster.url}/metrics", trust_env=False).text
        )
