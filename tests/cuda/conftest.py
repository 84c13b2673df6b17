"""These tests need only torch, Triton, transformers and pytest. Without a GPU, they are interpreted."""

import os

import numpy as np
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


@pytest.fixture
def even_dot(monkeypatch):
    """The interpreter multiplies with numpy's BLAS, whose order of summing depends on a row's place."""
    monkeypatch.setattr(
        np, "matmul", lambda a, b, dtype: np.einsum("ik,kj", a.astype(dtype), b.astype(dtype))
    )
