from types import SimpleNamespace

import httpx
import pytest

from headrace.deploy.cluster import run_cluster
from headrace.settings import Settings
from tests.adapters import save_adapter
from tests.manager.changing import ADMIN_KEY, API_KEY, await_replicas, save_model


@pytest.fixture(scope="package")
def files(tmp_path_factory):
    """`first` and `second` are two versions of one model. `peft` has PEFT's model for each adapter's name."""
    root = tmp_path_factory.mktemp("changing")
    first, second = (save_model(root / name, seed=seed) for seed, name in enumerate(("first", "second")))
    other = save_model(root / "other", kind="qwen3", seed=2, head_dim=16, max_position_embeddings=256)
    configs = {"red": {}, "green": {"use_rslora": True, "rank_pattern": {"q_proj": 2}}, "blue": {"r": 3}}
    peft = {
        name: save_adapter(first, root / name, seed, **config)
        for seed, (name, config) in enumerate(configs.items())
    }
    return SimpleNamespace(root=root, first=first, second=second, other=other, peft=peft)


@pytest.fixture(scope="package")
def changing(files):
    """`main` has two replicas, each with room for two adapters. `other` scales to zero."""
    other = {"model": str(files.other), "served_model_name": "other", "replicas": 0, "max_replicas": 1}
    settings = Settings(
        model=str(files.first),
        served_model_name="main",
        replicas=2,
        models=[other | {"scale_down_delay_s": 2}],
        lora_modules={"red": str(files.root / "red")},
        max_loras=2,
        max_lora_rank=8,
        port=0,
        threads=1,
        api_key=API_KEY,
        admin_key=ADMIN_KEY,
    )
    with run_cluster(settings) as running:
        yield running


@pytest.fixture
def client(changing):
    await_replicas(changing.client, 2)
    return changing.client


@pytest.fixture
def http(changing):
    with httpx.Client(base_url=changing.url, timeout=120, trust_env=False) as client:
        client.headers["authorization"] = f"Bearer {API_KEY}"
        yield client


@pytest.fixture
def admin(changing):
    with httpx.Client(base_url=changing.url, timeout=120, trust_env=False) as client:
        client.headers["authorization"] = f"Bearer {ADMIN_KEY}"
        yield client
