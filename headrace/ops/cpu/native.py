"""Finds the compiled variants, and declares csrc/interface.h to ctypes."""

import ctypes
from ctypes import POINTER, Structure, c_float, c_int32, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from importlib.util import find_spec

VARIANTS = ("portable", "avx2", "avx512", "avx512_bf16")  # slowest first, as headrace_cpu_level() counts
DTYPES = ("bfloat16", "int16")
FORMATS = (*DTYPES, "int8")
PADDING = 64


class OpKind(IntEnum):
    EMBED = 0
    LINEAR = 1
    ADD_LINEAR = 2
    GATED_LINEAR = 3
    ROTATE = 4
    ATTEND = 5
    KEEP_OUTPUTS = 6
    NORMALIZE = 7
    ADD_NORMALIZED = 8


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = _fields(c_void_p, "data scales bias") + _fields(c_int32, "outputs inputs compact")


class Op(Structure):
    _fields_ = (
        _fields(c_int32, "kind input_stride output_stride")
        + _fields(c_void_p, "input output norm")
        + _fields(Matrix, "matrix")
        + _fields(c_void_p, "cache rotary")
        + _fields(c_int32, "rotary_size window")
        + _fields(c_float, "cap")
    )


class Model(Structure):
    _fields_ = _fields(c_int32, "format hidden_size num_heads num_kv_heads head_size gelu") + _fields(
        c_float, "norm_epsilon attention_scale embedding_scale"
    )


class Batch(Structure):
    _fields_ = _fields(c_void_p, "token_ids embeddings segments blocks output_rows") + _fields(
        c_int32, "num_segments num_outputs"
    )


class Draw(Structure):
    _fields_ = (
        _fields(c_uint64, "key") + _fields(c_float, "temperature top_p min_p") + _fields(c_int32, "top_k")
    )


@cache
def open_library(path: str) -> ctypes.CDLL:
    """Calls into it release the GIL."""
    library = ctypes.CDLL(path)
    library.headrace_open.restype = c_void_p
    library.headrace_open.argtypes = (POINTER(Model), c_int32)
    library.headrace_close.argtypes = library.headrace_block_bytes.argtypes = (c_void_p,)
    library.headrace_pack.argtypes = (c_void_p, POINTER(Matrix), c_void_p, c_int32, c_int32)
    library.headrace_forward.argtypes = (c_void_p, POINTER(Op), c_int32, POINTER(Batch))
    library.headrace_sample.argtypes = (
        c_void_p,
        c_void_p,
        c_int32,
        c_int32,
        POINTER(Draw),
        c_int32,
        c_void_p,
    )
    return library


@cache
def runnable_variants() -> dict[str, str]:
    """The path of each variant that was built and that this CPU runs, slowest first."""
    specs = {name: find_spec(f"{__package__}._{name}") for name in VARIANTS}
    paths = {name: spec.origin for name, spec in specs.items() if spec and spec.origin}
    if "portable" not in paths:
        return {}
    level = open_library(paths["portable"]).headrace_cpu_level()
    return {name: paths[name] for name in VARIANTS[: level + 1] if name in paths}
