"""These tests need only torch, Triton, transformers and pytest. Without a GPU, Triton's interpreter runs them."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session", params=["float32", "float16", "bfloat16"])
def dtype(request, device):
    if (device, request.param) == ("cpu", "bfloat16"):
        pytest.skip("the interpreter cannot multiply bfloat16")
    return getattr(torch, request.param)


@pytest.fixture(scope="session")
def cuda(device):
    """An engine's settings."""
    return {"backend": "cuda", "device": device, "dtype": "float32"}
