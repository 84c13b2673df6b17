"""NVIDIA's ModelOpt: FP8 and NVFP4, also side by side."""

from headrace.models.formats import fp8
from headrace.models.formats.scales import read_row_factors, read_scales, scaled
from headrace.models.formats.stored import Stored
from headrace.ops.quantized import Code, Quantized


def read(stored: Stored) -> Quantized:
    if "pre_quant_scale" in stored:
        raise stored.fault("pre_quant_scale", "scales the inputs, which Headrace does not support")
    if stored.dtype("weight") != "uint8":
        return fp8.read(stored)
    codes = stored.read_codes("weight", "uint8", -(-stored.inputs // 2))
    scales = read_scales(stored, "weight_scale", is_fp8=True)
    return scaled(stored, Code.FP4, codes, scales, row_factors=read_row_factors(stored, "weight_scale_2"))
