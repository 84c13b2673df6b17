"""Chooses the back end for a device and a number format."""

import os
from importlib.util import find_spec

import torch

from headrace.ops.cpu import native
from headrace.ops.cpu.backend import CpuBackend
from headrace.ops.interface import Backend
from headrace.ops.reference.backend import ReferenceBackend
from headrace.protocol.errors import StartupError

_TORCH_DTYPES = ("float32", "float16", "bfloat16")


def torch_dtype(backend: str, device: str, dtype: str) -> str:
    if dtype == "auto":
        return "float32" if device == "cpu" else "bfloat16"
    if dtype not in _TORCH_DTYPES:
        raise StartupError(f"The {backend} back end cannot run {dtype}; it runs {', '.join(_TORCH_DTYPES)}.")
    return dtype


def require_triton(device: str) -> None:
    if device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise StartupError("The cuda back end needs a GPU, and a build of torch with CUDA.")
    if not find_spec("triton"):
        raise StartupError("The cuda back end needs Triton. Install it, or pass --backend reference.")


def select_backend(
    *,
    backend: str,
    device: str,
    dtype: str,
    variant: str,
    num_threads: int,
    max_rows: int,
    repeatable: bool,
    kv_cache_dtype: str,
) -> Backend:
    if kv_cache_dtype not in ("auto", "fp8"):
        raise StartupError(f"The KV cache cannot be {kv_cache_dtype}; it can be auto or fp8.")
    fp8_cache = kv_cache_dtype == "fp8"
    variants = native.runnable_variants()
    native_dtype = dtype in ("auto", *native.DTYPES)
    if backend == "auto":
        backend = "cuda" if device != "cpu" else "cpu" if variants and native_dtype else "reference"

    if backend == "cuda":
        require_triton(device)
        from headrace.ops.cuda.backend import CudaBackend

        torch.set_num_threads(num_threads)
        return CudaBackend(device, torch_dtype(backend, device, dtype), repeatable, max_rows, fp8_cache)
    if backend == "reference":
        torch.set_num_threads(num_threads)
        return ReferenceBackend(device, torch_dtype(backend, device, dtype), fp8_cache)

    if not variants:
        raise StartupError("The cpu back end was not built. Install a C++ compiler, then Headrace again.")
    if not native_dtype:
        raise StartupError(f"The cpu back end cannot run {dtype}; it runs {', '.join(native.DTYPES)}.")
    if variant not in ("auto", *variants):
        raise StartupError(f"This machine cannot run the {variant} kernels; it runs {', '.join(variants)}.")
    torch.set_num_threads(1)  # torch's idle workers spin, on the cores that the kernels need
    variant = list(variants)[-1] if variant == "auto" else variant
    return CpuBackend(variant, dtype, num_threads, max_rows, fp8_cache)
