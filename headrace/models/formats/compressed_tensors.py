"""compressed-tensors, which llm-compressor writes: FP8, INT8, packed integers, NVFP4 and MXFP4."""

import torch
from torch import Tensor

from headrace.models.formats import fp8
from headrace.models.formats.scales import read_row_factors, read_scales, scaled
from headrace.models.formats.stored import Stored
from headrace.models.formats.words import as_codes, as_zeros, code_of, count_words
from headrace.ops.quantized import Code, Quantized


def read(stored: Stored) -> Quantized:
    if "weight_packed" not in stored:
        if stored.dtype("weight") != "int8":
            return fp8.read(stored)
        return _integers(stored, Code.INT8, stored.read_codes("weight", "int8", stored.inputs))
    if stored.dtype("weight_packed") == "uint8":
        return _fp4(stored)
    code = code_of(stored.length("weight_packed", axis=1), stored.inputs)
    words = stored.read_codes("weight_packed", "int32", count_words(stored.inputs, code))
    return _integers(stored, code, as_codes(words, code))


def _integers(stored: Stored, code: Code, codes: Tensor) -> Quantized:
    scales = read_scales(stored, "weight_scale")
    has_zeros = "weight_zero_point" in stored or not stored.scheme.is_symmetric
    zeros = _read_zeros(stored, code, scales) if has_zeros else None
    has_groups = "weight_g_idx" in stored or stored.scheme.has_act_order
    groups = stored.read("weight_g_idx", ("int32",), stored.inputs) if has_groups else None
    return scaled(stored, code, codes, scales, zeros, groups=groups)


def _read_zeros(stored: Stored, code: Code, scales: Tensor) -> Tensor:
    role = "weight_zero_point"
    if stored.dtype(role) == "int8":
        return stored.read(role, ("int8",), *stored.shape("weight_scale")).view(torch.int8).view(scales.shape)
    words = stored.read(role, ("int32",), count_words(len(scales), code), scales.shape[1])  # along the rows
    return as_zeros(words.T, code).T[: len(scales)]


def _fp4(stored: Stored) -> Quantized:
    codes = stored.read_codes("weight_packed", "uint8", -(-stored.inputs // 2))
    is_nvfp4 = "weight_global_scale" in stored or stored.dtype("weight_scale") == "float8_e4m3fn"
    factors = 1 / read_row_factors(stored, "weight_global_scale") if is_nvfp4 else None
    return scaled(stored, Code.FP4, codes, read_scales(stored, "weight_scale", is_nvfp4), row_factors=factors)
