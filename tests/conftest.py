import gc
import json
import os
import secrets
import shutil
import subprocess
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from hypothesis import HealthCheck, settings

from headrace import Client
from headrace.deploy.cluster import run_cluster
from headrace.deploy.redis_server import redis_socket, start_redis
from headrace.models.files import fetch_model
from headrace.settings import Settings
from headrace.streams.keys import Keyspace
from tests.cli.running import serving, url_in
from tests.serving import GPT2, MARCO, MINILM, MODEL, SMOLVLM
from tests.tiny_models import save_tiny_model

FIRST_RELEASE = "1385c2e"
_running = defaultdict(ExitStack)  # by the name of a shared cluster's fixture

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # `make check-cuda` is for GPUs
os.environ["OMP_WAIT_POLICY"] = "passive"  # torch's idle threads would spin on the other worker's core
os.environ["TRITON_INTERPRET"] = "1"  # before any module's imports bring Triton in
os.environ["XDG_STATE_HOME"] = str(Path(__file__).parents[1] / ".pytest_cache")  # for the request log

# The same examples on every run, and no deadline, so that a busy machine fails nothing.
settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=60,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=2000)
settings.load_profile("quick")  # pytest --hypothesis-profile=thorough overrides this


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs all the tests that share a cluster, or a module's fixtures. The longest go first."""
    items.sort(key=lambda item: item.path.stem not in ("test_chaos", "test_ray_cluster", "test_manifests"))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_shared_cluster(item) or item.path.stem))
    gc.freeze()  # or every full collection would walk torch, transformers and Ray


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """A worker stops a shared cluster after its last test, since even an idle one takes a core's time."""
    name = _shared_cluster(item)
    if hasattr(item.config, "workerinput") and name and name != (nextitem and _shared_cluster(nextitem)):
        _running[name].close()


def _shared_cluster(item):
    return next((name for name in ("cluster", "served", "changing") if name in item.fixturenames), None)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory) -> Path:
    """The folder of a random Llama with the sizes of `TINY_LLAMA`. Shared: copy it before changing it."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny_model"))


@pytest.fixture(scope="session")
def image_model(tmp_path_factory):
    """Gives the folder of a random model of a type that takes images. Shared, as `tiny_model` is."""
    from tests.image_models import save_image_model  # which waits for torch

    return cache(lambda kind: save_image_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def smollm() -> Path:
    """The folder of SmolLM2-135M-Instruct, downloaded on first use."""
    return fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def released(tmp_path_factory) -> Path:
    """The first release's files, without kernels. A Python that starts in this folder imports them."""
    command = ["git", "-C", Path(__file__).parents[1], "archive", FIRST_RELEASE]
    if not shutil.which("git") or (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip(f"the first release, commit {FIRST_RELEASE}, needs git and this checkout's history")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="session")
def redis_url():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        server = start_redis(Path(folder))
        yield f"unix://{redis_socket(Path(folder))}"
        server.kill()
        server.wait()


@pytest.fixture
def keyspace(redis_url):
    return Keyspace(redis_url, namespace=secrets.token_hex(4))


@pytest.fixture(scope="session")
def cluster(smollm):
    """Two replicas of SmolLM2-135M with a context of 1,024, on an embedded Ray and Redis."""
    settings = Settings(model=str(smollm), served_model_name=MODEL, replicas=2, port=0, max_model_len=1024)
    with _running["cluster"] as stack:
        yield stack.enter_context(run_cluster(settings))


@pytest.fixture(scope="session")
def served(tmp_path_factory, smollm):
    """`headrace serve` with two gateways, and a model of each other kind.

    SmolVLM has a draft model, and spare tokens named <think> and </think>. GPT-2 runs on the fallback.
    """
    folder = tmp_path_factory.mktemp("tokenizer")
    for file in fetch_model(SMOLVLM).glob("tokenizer*.json"):
        shutil.copy(file, folder)
    file = folder / "tokenizer.json"
    renamed = file.read_text().replace("<|reserved_special_token_0|>", "<think>")
    file.write_text(renamed.replace("<|reserved_special_token_1|>", "</think>"))
    draft = save_tiny_model(tmp_path_factory.mktemp("draft"), vocab_size=49152)
    shutil.copy(smollm / "tokenizer.json", draft)
    flags = [SMOLVLM, "--tokenizer", file, "--draft-model", draft, "--allowed-media-domains", "127.0.0.1"]
    flags += ["--models", json.dumps([{"model": GPT2}]), "--gateways", 2]
    flags += ["--embedding-model", MINILM, "--rerank-model", MARCO]
    with _running["served"] as stack:
        process, output = stack.enter_context(serving(*flags))
        yield SimpleNamespace(
            process=process, output=output, client=stack.enter_context(Client(url_in(output)))
        )


@pytest.fixture
def http(cluster):
    with httpx.Client(base_url=cluster.url, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture
def anyio_backend():
    return "asyncio"
