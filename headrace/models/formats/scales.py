"""Gives each row of a matrix its own scales, from those that a checkpoint shares among rows."""

from dataclasses import replace

import torch
from torch import Tensor

from headrace.models.formats.stored import Stored
from headrace.ops.quantized import LEAST_GROUP, Code, Quantized
from headrace.protocol.errors import StartupError

SCALE_DTYPES = ("float16", "bfloat16", "float32")
_EXPONENTS = ("uint8", "float8_e8m0fnu")  # 2 ** (byte - 127)
_INPUT_KINDS = {Code.FP8: "float", Code.INT8: "int"}


def read_scales(stored: Stored, role: str, is_fp8: bool = False) -> Tensor:
    """The whole matrix's, [blocks of rows, groups]. With `is_fp8` they are E4M3's bits."""
    dtypes = ("float8_e4m3fn",) if is_fp8 else (*SCALE_DTYPES, *_EXPONENTS)
    scales = stored.read(role, dtypes, *stored.shape(role))
    if scales.dim() == 4 and scales.shape[1::2] == (1, 1):  # ModelOpt's blocks
        scales = scales[:, 0, :, 0]
    if scales.dim() > 2:
        raise stored.fault(role, f"has shape {tuple(scales.shape)}, which no scales have")
    if scales.dim() < 2:
        scales = scales.reshape(-1, 1)
    elif stored.is_transposed and scales.shape != (stored.outputs, 1):
        scales = scales.T
    if stored.dtype(role) in _EXPONENTS:
        return (scales.to(torch.int16) << 7).view(torch.bfloat16)
    return scales


def read_row_factors(stored: Stored, role: str) -> Tensor:
    """float32, for the wanted rows."""
    factors = read_scales(stored, role)
    if factors.shape[1] != 1:
        raise stored.fault(role, f"has shape {tuple(factors.shape)}, where there is one scale for a matrix")
    return factors[_own_rows(stored, factors, _find_block(stored, factors)[0]), 0].float()


def scaled(
    stored: Stored,
    code: Code,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    row_factors: Tensor | None = None,
    groups: Tensor | None = None,
) -> Quantized:
    """`codes` and `row_factors` are the wanted rows'; `scales` and `zeros` the whole matrix's.

    `groups` has the group of each input, where they may not be in order.
    """
    height, size = _find_block(stored, scales)
    rows = _own_rows(stored, scales, height)
    scales = scales[rows].contiguous()
    factors = torch.ones(len(codes), device=codes.device) if row_factors is None else row_factors
    if not (_is_finite(scales) and _is_finite(factors)):
        raise StartupError(f"The scales of {stored.name} are not all finite.")
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e4m3fn)
    # Under an asymmetric scheme they stay, since all of a layer's experts must have one layout.
    if zeros is not None:
        zeros = None if stored.scheme.is_symmetric and not zeros.any() else zeros[rows].contiguous()

    rounds_inputs = _INPUT_KINDS.get(code) in stored.scheme.rounded_inputs
    codes = codes[:, : -(-stored.inputs * code.bits // 8)].contiguous()  # a word can end in fillers
    plain = Quantized(code, codes, factors, num_inputs=stored.inputs, rounds_inputs=rounds_inputs)
    if scales.shape[1] == 1 and zeros is None:
        return replace(plain, row_scales=factors * scales[:, 0].float())
    grouped = replace(plain, scales=scales, zeros=zeros, group_size=size)
    return grouped if groups is None or scales.shape[1] == 1 else _in_groups(stored, grouped, groups)


def _find_block(stored: Stored, scales: Tensor) -> tuple[int, int]:
    """The rows and the columns that share a scale."""
    outputs, whole_row = stored.outputs, -(-stored.inputs // LEAST_GROUP) * LEAST_GROUP
    blocks = [(outputs, whole_row), (1, whole_row), *sorted(stored.scheme.blocks, reverse=True)]
    if stored.num_experts and not stored.is_transposed:
        blocks.append((-(-outputs // 2), whole_row))  # one for the gate, and one for the up rows
    for height, size in blocks:
        if scales.shape == (-(-outputs // height), -(-stored.inputs // size)):
            return height, size
    raise StartupError(
        f"The scales of {stored.name} have shape {tuple(scales.shape)}, which does not fit its "
        f"{(outputs, stored.inputs)} weights in any groups or blocks that the config states."
    )


def _own_rows(stored: Stored, scales: Tensor, height: int) -> slice | Tensor:
    if height == 1:
        return stored.rows
    return torch.arange(stored.outputs, device=scales.device)[stored.rows] // height


def _is_finite(scales: Tensor) -> bool:
    if scales.dtype == torch.uint8:
        return bool((scales & 127).amax() < 127)
    return bool(scales.abs().amax().isfinite())


def _in_groups(stored: Stored, weight: Quantized, groups: Tensor) -> Quantized:
    assert weight.scales is not None
    columns = torch.arange(weight.num_columns, dtype=torch.int32, device=groups.device)
    in_order = columns[: stored.inputs] // weight.group_size
    if (groups == -1).all():  # compressed-tensors never set them
        groups = in_order
    if groups.min() < 0 or groups.max() >= weight.scales.shape[1]:
        raise StartupError(f"The g_idx of {stored.name} names a group beyond its {weight.scales.shape[1]}.")
    if not groups.equal(in_order):
        return weight.regroup(weight.unpacked()[:, : stored.inputs], groups)
    # An expert that calibration never reached is in order, and must have the layout of the others.
    return (
        replace(weight, order=columns) if stored.scheme.has_act_order and "experts" in stored.name else weight
    )
