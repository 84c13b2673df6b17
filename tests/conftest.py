import os
import secrets
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import httpx
import pytest
from hypothesis import HealthCheck, settings

from headrace.deploy.cluster import run_cluster
from headrace.deploy.redis_server import redis_socket, start_redis
from headrace.models.files import fetch_model
from headrace.settings import Settings
from headrace.streams.keys import Keyspace
from tests.serving import MODEL
from tests.tiny_models import save_tiny_model

FIRST_RELEASE = "1385c2e"

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # `make check-cuda` is for GPUs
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
        shared = (name for name in ("cluster", "changing") if name in item.fixturenames)
        item.add_marker(pytest.mark.xdist_group(next(shared, item.path.stem)))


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
    with run_cluster(settings) as running:
        yield running


@pytest.fixture
def http(cluster):
    with httpx.Client(base_url=cluster.url, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture
def anyio_backend():
    return "asyncio"
