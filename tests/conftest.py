from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from headrace.models.files import fetch_model
from tests.tiny_models import save_tiny_llama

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


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory) -> Path:
    """The folder of a random Llama with the sizes of `TINY_LLAMA`. Shared: copy it before changing it."""
    return save_tiny_llama(tmp_path_factory.mktemp("tiny_model"))


@pytest.fixture(scope="session")
def smollm() -> Path:
    """The folder of SmolLM2-135M-Instruct, downloaded on first use."""
    return fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct")
