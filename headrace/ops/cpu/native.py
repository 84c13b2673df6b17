"""Finds the compiled variants, and declares csrc/interface.h to ctypes."""

import ctypes
import logging
from ctypes import POINTER, Structure, c_float, c_int32, c_int64, c_long, c_void_p
from enum import IntEnum, auto
from functools import cache
from importlib.util import find_spec

from headrace.ops.quantized import Code

logger = logging.getLogger(__name__)

VARIANTS = ("portable", "arm_dotprod", "avx2", "avx512_bw", "avx512", "avx512_bf16", "amx")  # slowest first
AMX_LIBRARY = "avx512_bf16"  # `amx` is this variant with a switch set
DTYPES = ("bfloat16", "int16")
PADDING = 64
PLAIN, COMPACT = 4, 5  # how a matrix is stored, after the four of `Code`


class OpKind(IntEnum):
    INSERT = 0
    NORMALIZE = auto()
    SCALE = auto()
    GATE = auto()
    EMBED = auto()
    LINEAR = auto()
    ROTATE = auto()
    STORE_LATENT = auto()
    ATTEND = auto()
    SAVE = auto()
    PREVIOUS = auto()
    MOVE_OUTPUTS = auto()
    KEEP_OUTPUTS = auto()
    PER_HEAD = auto()
    ROUTE = auto()
    MIX_EXPERTS = auto()
    RECUR = auto()
    LORA = auto()
    CAP = auto()


def padded(size: int) -> int:
    return -(-size // PADDING) * PADDING


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = fields(c_void_p, "data scales bias group_scales zeros order") + fields(
        c_int32, "outputs inputs group_size num_groups storage scale_type"
    )

    @property
    def encoded_size(self) -> int:
        """Room for a row of its input, in 16-bit numbers: at least `encoded_stride` in csrc/encode.h."""
        return int(self.inputs * (2 if self.storage == Code.FP8 else 1) + PADDING)


class Codes(Structure):
    _fields_ = fields(c_void_p, "data") + fields(c_int64, "stride row_bytes") + fields(c_int32, "is_bfloat16")


class Rows(Structure):
    _fields_ = fields(c_void_p, "data") + fields(c_int32, "stride size")


class Norm(Structure):
    _fields_ = fields(c_void_p, "weights") + fields(c_float, "epsilon")


class Rotary(Structure):
    _fields_ = fields(c_void_p, "table axes") + fields(c_int32, "size")


class Heads(Structure):
    _fields_ = fields(c_int32, "num_heads num_kv_heads size latent_size")


class DeltaNet(Structure):
    _fields_ = fields(c_int32, "num_key_heads num_value_heads key_size value_size width")


class Cache(Structure):
    _fields_ = fields(c_void_p, "data") + fields(c_int32, "group is_fp8")


class Site(Structure):
    _fields_ = fields(c_int32, "first_segment num_segments")


class Op(Structure):
    _fields_ = fields(c_int32, "kind") + fields(c_void_p, "arguments")


class Program(Structure):
    _fields_ = fields(POINTER(Op), "ops") + fields(c_int32, "num_ops encoded_size")


class Table(Structure):
    _fields_ = fields(c_void_p, "states tokens drafts blocks counts biases adapters") + fields(
        c_int64, "tokens_stride group_stride blocks_stride vocab_stride adapters_stride"
    )


class Batch(Structure):
    _fields_ = fields(c_void_p, "runs embedded_rows placed_rows places embeddings") + fields(
        c_int32, "num_runs num_embedded num_placed embedding_size"
    )


class Sampling(Structure):
    _fields_ = (
        fields(c_void_p, "logits results mask_of_row masks")
        + fields(c_int64, "logits_stride masks_stride")
        + fields(c_int32, "vocab_size num_top drafting")
    )


# Each function's result, and its arguments after the context.
SIGNATURES = {
    "stop": (None, ()),
    "close": (None, ()),
    "block_bytes": (c_int32, (POINTER(Heads), c_int32)),
    "snapshot_bytes": (c_long, (POINTER(DeltaNet),)),
    "slot_bytes": (c_long, (POINTER(DeltaNet),)),
    "finish": (None, (c_long,)),
    "pack": (None, (POINTER(Matrix), POINTER(Codes), c_void_p, c_int32, c_int32)),
    "pack_codes": (None, (POINTER(Matrix), POINTER(Codes), c_void_p, c_int32, c_int32)),
    "copy": (c_long, (c_void_p, c_void_p, c_long, c_long, c_long)),
    "scatter": (c_long, (c_void_p, c_void_p, c_void_p, c_long)),
    "forward": (c_long, (POINTER(Program), POINTER(Table), POINTER(Batch))),
    "sample": (c_long, (POINTER(Sampling), POINTER(Table), POINTER(Batch))),
}


@cache
def open_library(path: str) -> ctypes.CDLL:
    """Calls into it release the GIL."""
    library = ctypes.CDLL(path)
    library.headrace_open.restype = c_void_p
    library.headrace_open.argtypes = (c_int32, c_int32, c_int32)
    for name, (result, arguments) in SIGNATURES.items():
        function = getattr(library, f"headrace_{name}")
        function.restype, function.argtypes = result, (c_void_p, *arguments)
    return library


@cache
def runnable_variants() -> dict[str, str]:
    """The path of each variant that was built and that this CPU runs, slowest first."""
    specs = {name: find_spec(f"{__package__}._{name}") for name in VARIANTS}
    paths = {name: spec.origin for name, spec in specs.items() if spec and spec.origin}
    if "portable" not in paths:
        return {}
    portable = open_library(paths["portable"])
    runnable = {name: path for name, path in paths.items() if portable.headrace_cpu_runs(name.encode())}
    path = runnable.get(AMX_LIBRARY)
    if path and portable.headrace_cpu_runs(b"amx") and open_library(path).headrace_has_amx():
        runnable["amx"] = path
    return runnable


@cache
def start_amx(library: ctypes.CDLL) -> bool:
    """Asks Linux for the tiles, and tries them on a few small products."""
    if not library.headrace_request_amx():
        problem = "Linux refused this process the use of AMX"
    elif not library.headrace_amx_agrees():
        problem = "AMX gave other results than AVX-512 in a trial"
    else:
        return True
    logger.warning("%s, so the %s kernels run instead.", problem, AMX_LIBRARY)
    return False
