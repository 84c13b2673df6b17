"""Decodes a tile of packed weights, and multiplies it. The dense and the experts' kernels share this.

No weight is converted from an integer. Its bits are moved into a 16-bit float, two to a register, and one
exact subtraction or multiplication then gives its value.
"""

import math

import triton
import triton.language as tl

from headrace.ops.cuda.packing import INPUT_GROUP
from headrace.ops.quantized import Code

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INT8, FP8, INT4 = (tl.constexpr(each.value) for each in (Code.INT8, Code.FP8, Code.INT4))
_INPUT_GROUP = tl.constexpr(INPUT_GROUP)


@triton.constexpr_function
def _common_divisor(first: int, second: int) -> int:
    return math.gcd(first, second)


@triton.constexpr_function
def _move_instructions(left: int, mask: int) -> str:
    shift = f"shl.b32 moved, $1, {left}" if left >= 0 else f"shr.u32 moved, $1, {-left}"
    return f"{{ .reg .b32 moved; {shift}; lop3.b32 $0, moved, {mask * 0x10001}, $2, 0x6a; }}"


@triton.jit
def _move(halves: tl.tensor, LEFT: tl.constexpr, MASK: tl.constexpr, flipped: tl.tensor) -> tl.tensor:
    """(halves << LEFT) & MASK ^ flipped, where `MASK` keeps no bit that was shifted in.

    So a register's two halfwords can be shifted as one word, which the compiler does not find.
    """
    if IS_INTERPRETED:
        moved = (halves << LEFT if LEFT >= 0 else halves >> -LEFT) & MASK ^ flipped
    else:
        instructions: tl.constexpr = _move_instructions(LEFT, MASK)
        moved = tl.inline_asm_elementwise(instructions, "=r,r,r", [halves, flipped], tl.uint16, True, 2)
    return moved


@triton.jit
def _field(
    halves: tl.tensor, AT: tl.constexpr, CODE: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The value of the code at bit `AT` of each halfword. An integer's is too large by `_offset`."""
    mantissa: tl.constexpr = DTYPE.fp_mantissa_width
    # From this float on, the lowest bit counts ones.
    whole: tl.constexpr = (DTYPE.exponent_bias + mantissa) << mantissa
    if CODE == INT4:
        values = _move(halves, -AT, 0xF, tl.full([1, 1], whole, tl.uint16)).to(DTYPE, bitcast=True)
    elif CODE == INT8:  # bfloat16 has room for seven bits. The eighth lands in the exponent, and adds 128
        low = _move(halves, -AT, 0x7F, tl.full([1, 1], whole, tl.uint16)).to(DTYPE, bitcast=True)
        values = low - _move(halves, -AT, 0x80, tl.full([1, 1], whole, tl.uint16)).to(DTYPE, bitcast=True)
    else:
        own_mantissa: tl.constexpr = 3 if CODE == FP8 else 1
        own_bias: tl.constexpr = 7 if CODE == FP8 else 1
        place: tl.constexpr = mantissa - own_mantissa
        sizes = _move(halves, place - AT, ((1 << BITS - 1) - 1) << place, tl.full([1, 1], 0, tl.uint16))
        values = _move(halves, 16 - BITS - AT, 0x8000, sizes).to(DTYPE, bitcast=True)
        values *= tl.full([1, 1], 2.0 ** (DTYPE.exponent_bias - own_bias), tl.float32).to(DTYPE)
    return values


@triton.constexpr_function
def _offset(code: int, dtype: tl.dtype) -> int:
    return int(2**dtype.fp_mantissa_width + 8) if code == Code.INT4 else 0


@triton.jit
def _load_scales(
    scales: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    FORMAT: tl.constexpr,
    STEP: tl.constexpr,
    IS_EVEN: tl.constexpr,
) -> tl.tensor:
    """[outputs, pieces]: the step's columns in equal pieces, each of which lies in one group."""
    piece: tl.constexpr = _common_divisor(FORMAT.group_size, STEP)
    if piece == FORMAT.group_size:
        group = tl.multiple_of(start // piece, STEP // piece) + tl.arange(0, STEP // piece)[None, :]
    else:
        group = (start + piece * tl.arange(0, STEP // piece)[None, :]) // FORMAT.group_size
    at = scales + output * FORMAT.num_groups + group
    return tl.load(at) if IS_EVEN else tl.load(at, group < FORMAT.num_groups, 0)


@triton.jit
def _by_column(of_pieces: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    outputs: tl.constexpr = of_pieces.shape[0]
    pieces: tl.constexpr = of_pieces.shape[1]
    return tl.reshape(tl.broadcast_to(of_pieces[:, :, None], outputs, pieces, STEP // pieces), outputs, STEP)


@triton.jit
def decode(
    codes: tl.tensor,
    scales: tl.tensor | None,
    output: tl.tensor,
    start: tl.tensor,
    FORMAT: tl.constexpr,
    STEP: tl.constexpr,
    IS_EVEN: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[outputs, STEP]: the weights from column `start` on, before their rows' scales.

    Without `IS_EVEN` it may pass the end of a row, and has finite numbers there.
    """
    half: tl.constexpr = tl.float16 if tl.float32 == DTYPE else DTYPE
    outputs: tl.constexpr = output.shape[0]
    code: tl.constexpr = FORMAT.code
    fields: tl.constexpr = 16 // FORMAT.bits
    index = tl.multiple_of(start // fields, STEP // fields) + tl.arange(0, STEP // fields)[None, :]
    at = codes.to(tl.pointer_type(tl.uint16)) + output * (FORMAT.num_columns // fields) + index
    halves = tl.load(at) if IS_EVEN else tl.load(at, index < FORMAT.num_columns // fields, 0)

    if fields == 2:
        weights = tl.join(_field(halves, 0, code, 8, half), _field(halves, 8, code, 8, half))
    else:
        even = tl.join(_field(halves, 0, code, 4, half), _field(halves, 8, code, 4, half))
        weights = tl.join(even, tl.join(_field(halves, 4, code, 4, half), _field(halves, 12, code, 4, half)))
    weights = tl.permute(tl.reshape(weights, outputs, STEP // fields // 16, 16, fields), 0, 1, 3, 2)
    weights = tl.reshape(weights, outputs, STEP).to(DTYPE)

    offset: tl.constexpr = _offset(code, half)
    if scales is not None:
        factors = _load_scales(scales, output, start, FORMAT, STEP, IS_EVEN)
    if FORMAT.has_zeros:
        words = factors.to(tl.int32, bitcast=True)
        zeros = (words & 0xFF ^ 0x4B000080).to(tl.float32, bitcast=True) - (2.0**23 + 128 - offset)
        weights -= _by_column(zeros.to(DTYPE), STEP)
        factors = (words & -256).to(tl.float32, bitcast=True)
    elif offset:
        weights -= tl.full([1, 1], offset, tl.float32).to(DTYPE)
    if scales is not None:
        if factors.dtype == tl.uint8:
            factors = _field(factors.to(tl.uint16), 0, FP8, 8, half)
        weights *= _by_column(
            factors.to(DTYPE) if factors.dtype == DTYPE else factors.to(tl.float32).to(DTYPE), STEP
        )
    return weights


@triton.jit
def sum_products(
    codes: tl.tensor,
    scales: tl.tensor | None,
    output: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor | None,
    row: tl.tensor,
    is_live: tl.tensor,
    first: tl.tensor,
    SPAN: tl.constexpr,
    X_STRIDE: tl.constexpr,
    FORMAT: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """float32 [outputs, rows], over `SPAN` columns from `first` on. `rescale` finishes it.

    `output` is int64 [outputs, 1], and `row` int64 [1, rows]. With `x_scales`, `x` is rounded.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    is_whole: tl.constexpr = dtype == tl.int8 and scales is None
    total = tl.full([output.shape[0], row.shape[1]], 0, tl.int32 if is_whole else tl.float32)
    size: tl.constexpr = FORMAT.num_inputs if x_scales is None else FORMAT.num_columns
    IS_EVEN: tl.constexpr = size == FORMAT.num_columns and size % SPAN == 0 and SPAN % STEP == 0
    for offset in range(0, SPAN, STEP):
        start = tl.multiple_of(first + offset, STEP)
        k = start + tl.arange(0, STEP)
        reads_x = is_live if IS_EVEN else is_live & (k[:, None] < size)
        inputs = tl.load(x + row * X_STRIDE + k[:, None], reads_x, 0.0)
        if x_scales is None:
            weights = decode(codes, scales, output, start, FORMAT, STEP, IS_EVEN, dtype)
            total = tl.dot(weights, inputs, total, input_precision="ieee")
        else:
            tl.static_assert(STEP == _INPUT_GROUP)
            at = codes.to(tl.pointer_type(dtype)) + output * size + k[None, :]
            weights = tl.load(at) if IS_EVEN else tl.load(at, k[None, :] < size, 0.0)
            if scales is None:  # Hopper's tensor cores sum FP8 in about 14 bits, so each step starts anew
                total = tl.dot(weights, inputs, total, max_num_imprecise_acc=STEP, out_dtype=total.dtype)
            else:
                num_groups: tl.constexpr = (size + STEP - 1) // STEP
                of_rows = tl.load(x_scales + row * num_groups + tl.minimum(start // STEP, num_groups - 1))
                factors = _load_scales(scales, output, start, FORMAT, STEP, IS_EVEN) * of_rows
                total = tl.fma(tl.dot(weights, inputs).to(tl.float32), factors, total)
    return total.to(tl.float32)


@triton.jit
def rescale(
    total: tl.tensor,
    row_scales: tl.tensor,
    output: tl.tensor,
    x_scales: tl.tensor | None,
    row: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """By the scales that are the same for all columns."""
    if x_scales is not None and FORMAT.group_size == 0:
        total *= tl.load(x_scales + row)
    return total * tl.load(row_scales + output)
