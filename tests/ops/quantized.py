"""Random quantized matrices of every layout that a weight format gives."""

import torch

from headrace.ops.quantized import Code, Quantized, pack

LAYOUTS = {
    "int8-rows": {"code": Code.INT8},  # --quantize int8
    "int8-w8a8": {"code": Code.INT8, "rounds_inputs": True},
    "int8-groups": {"code": Code.INT8, "group_size": 128, "dtype": torch.float16, "zeros": True},
    "fp8-rows": {"code": Code.FP8, "rounds_inputs": True},
    "fp8-blocks": {"code": Code.FP8, "group_size": 128, "dtype": torch.float32, "rounds_inputs": True},
    "int4-rows": {"code": Code.INT4},
    "int4-symmetric": {"code": Code.INT4, "group_size": 128, "dtype": torch.bfloat16},
    "int4-zeros": {"code": Code.INT4, "group_size": 32, "dtype": torch.float16, "zeros": True},
    "int4-act-order": {"code": Code.INT4, "group_size": 64, "dtype": torch.float16, "shuffled": True},
    "mxfp4": {"code": Code.FP4, "group_size": 32, "dtype": torch.bfloat16},
    "nvfp4": {"code": Code.FP4, "group_size": 16, "dtype": torch.float8_e4m3fn},
}
_TYPICAL_VALUE = {Code.INT8: 74, Code.FP8: 100, Code.INT4: 5, Code.FP4: 3}


def random_quantized(
    outputs, inputs, code, group_size=0, dtype=None, zeros=False, shuffled=False, rounds_inputs=False, seed=0
):
    """Its rows have a length of about one."""
    generator = torch.Generator().manual_seed(seed)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator)

    codes = integers(0, 2**code.bits, outputs, inputs).to(torch.uint8)
    if code == Code.FP8:
        codes[codes & 127 == 127] = 0  # NaN
    row_scales = (0.5 + torch.rand(outputs, generator=generator)) / _TYPICAL_VALUE[code] / inputs**0.5
    plain = {"num_inputs": inputs, "rounds_inputs": rounds_inputs}
    if not group_size:
        return Quantized(code, pack(codes, code), row_scales, **plain)
    shape = outputs, -(-inputs // group_size)
    scales = 0.25 + 1.5 * torch.rand(shape, generator=generator)
    if dtype == torch.float16:
        scales *= 2 * integers(0, 2, *shape) - 1
    half = 2 ** (code.bits - 1)
    zero_points = integers(-half, half, *shape).to(torch.int8) if zeros else None
    whole = Quantized(code, pack(codes, code), row_scales, scales.to(dtype), zero_points, group_size, **plain)
    if not shuffled:
        return whole
    return whole.regroup(codes, torch.randperm(inputs, generator=generator) // group_size)
