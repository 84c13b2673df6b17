"""These tests need only torch, Triton, transformers and pytest. Without a GPU, they are interpreted."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from headrace.ops.table import FULL, Retention, SlotTable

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


@pytest.fixture
def noise(device, dtype):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


@pytest.fixture
def table(device):
    """Its second group has a window of 37, and its third is for `SavedRows`."""
    from headrace.ops.cuda.device import CudaDevice

    return SlotTable(CudaDevice(device), 6, 1600, 1, [FULL, Retention(37), Retention(2)])


@pytest.fixture(scope="session")
def cuda(device):
    """An engine's settings."""
    return {"backend": "cuda", "device": device, "dtype": "float32"}


@pytest.fixture(scope="package", autouse=True)
def quick_interpreter():
    """Triton's interpreter spends most of its time on two things that change no result."""
    from triton.runtime import interpreter

    builder, call, patched = interpreter.interpreter_builder, interpreter.InterpretedFunction.__call__, set()

    def call_without_patching_again(self, *arguments, **options):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **options)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpretedFunction, "__call__", call_without_patching_again)
        # Outside debug mode it computes every integer twice, and then ignores the comparison.
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        yield


def _numbers(handle):
    """In float64. The interpreter keeps the formats that numpy lacks as their bits."""
    values = torch.from_numpy(handle.data.copy())
    kind = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}.get(handle.dtype.scalar.name)
    return (values.view(kind) if kind else values).double().numpy()


@pytest.fixture
def even_dot(monkeypatch):
    """Multiplies as tensor cores do, 16 terms at a time. numpy's order of summing depends on the shapes."""
    from triton.runtime import interpreter

    def create_dot(self, a, b, accumulator, *_):
        left, right, total = _numbers(a), _numbers(b), accumulator.data
        for start in range(0, len(right), 16):
            total = total + (left[:, start : start + 16] @ right[start : start + 16]).astype(total.dtype)
        return interpreter.TensorHandle(total, accumulator.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", create_dot)


@pytest.fixture
def bfloat16_arithmetic(monkeypatch, even_dot):
    """The interpreter would compute with the bits as integers, and round towards zero."""
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    binary_op, cast = builder.binary_op, builder.cast_impl

    def rounded(values, dtype):
        bits = torch.from_numpy(np.array(values)).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(bits.numpy(), dtype)

    def own_binary_op(self, left, right, op):
        if left.dtype.scalar.is_bf16():
            return rounded(op(_numbers(left), _numbers(right)), left.dtype.scalar)
        return binary_op(self, left, right, op)

    def own_cast(self, source, dtype):
        return rounded(source.data, dtype.scalar) if dtype.scalar.is_bf16() else cast(self, source, dtype)

    monkeypatch.setattr(builder, "binary_op", own_binary_op)
    monkeypatch.setattr(builder, "cast_impl", own_cast)
