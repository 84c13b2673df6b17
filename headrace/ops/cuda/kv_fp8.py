"""Keys and values in E4M3, as `ops/paged.py` lays them out. It takes bit operations, which sm_80 has too."""

import triton
import triton.language as tl

from headrace.ops import paged
from headrace.protocol.blocks import BLOCK_SIZE

TO_VALUE = tl.constexpr(BLOCK_SIZE)
# `read` gives E4M3's number over this. A softmax weight times this and a scale is about as large as a value.
SHRINKING = tl.constexpr(256.0)
_BLOCK = tl.constexpr(BLOCK_SIZE)
_PEAK, _LEAST_SCALE = tl.constexpr(paged.FP8_PEAK), tl.constexpr(paged.LEAST_SCALE)


@triton.jit
def scale_at(
    scales: tl.tensor, block: tl.tensor, offset: tl.tensor, head: tl.tensor, HEADS: tl.constexpr
) -> tl.tensor:
    """The key's. The value's is `TO_VALUE` further."""
    return scales + block.to(tl.int64) * (2 * HEADS * _BLOCK) + (2 * head * _BLOCK + offset)


@triton.jit
def narrow(heads: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From float32 [head, size] to codes, and a column of scales. Ties go to even."""
    scale = tl.maximum(tl.max(tl.abs(heads), 1, keep_dims=True) / _PEAK, _LEAST_SCALE)
    size = tl.abs(heads) / scale
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - 8 * 120
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # that sum's last bit is 2**-9
    magnitude = tl.where(size < 0.015625, subnormal, normal)
    return tl.where(heads < 0, magnitude - 128, magnitude).to(tl.int8), scale


@triton.jit
def read(at: tl.tensor, is_read: tl.tensor, is_inside: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Keys or values in either format. Any code widens to a finite number, so codes need no mask of rows."""
    if at.dtype.element_ty == tl.int8:
        numbers = _widen(tl.load(at, is_inside), dtype)
    else:
        numbers = tl.load(at, is_read & is_inside, 0.0)
    return numbers


@triton.jit
def _widen(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Under a wider sign and exponent, E4M3's bits are its number times a power of two."""
    if dtype == tl.bfloat16:
        # Two at a time: (code << 4) & 0x87f0 | 0x3800. That reads a subnormal as if it were normal, which is
        # off by at most 1/57,344 of the head's largest number.
        numbers = tl.inline_asm_elementwise(
            """{
            .reg .b32 a, b;
            prmt.b32 a, $2, 0, 0x9180;
            prmt.b32 b, $2, 0, 0xb3a2;
            shl.b32 a, a, 4;
            shl.b32 b, b, 4;
            lop3.b32 $0, a, 0x87f087f0, 0x38003800, 0xea;
            lop3.b32 $1, b, 0x87f087f0, 0x38003800, 0xea;
            }""",
            "=r,=r,r",
            [codes],
            tl.bfloat16,
            is_pure=True,
            pack=4,
        )
    else:
        numbers = ((codes.to(tl.int16) << 7) & ~0x407F).to(tl.float16, bitcast=True).to(dtype)
    return numbers
