"""`--quantize`: rounds a checkpoint's weights to the nearest code as they are loaded."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.ops.quantized import Code, Quantized, Weight, pack

INT4_GROUP = 32
_WEIGHTS_AT_A_TIME = 1 << 19  # in float32 they stay in the cache, and need little spare memory
_LEAST_SCALE = 1e-30
_LEAST_GROUP_SCALE = 2.0**-14  # float16's, beside the row's largest


def quantize(weight: Weight, method: str | None, is_vocabulary: bool = False) -> Weight:
    """A checkpoint's own quantization stays. The embedding and the head lose too much in 4 bits, so get 8."""
    if method is None or isinstance(weight, Quantized) or weight.is_meta:
        return weight
    round_rows = _METHODS["int8" if is_vocabulary and method == "int4" else method]
    step = max(_WEIGHTS_AT_A_TIME // weight.shape[1], 1) if weight.is_cpu else 4096
    whole = round_rows(weight[:1].float()).map(lambda each: each.new_empty(len(weight), *each.shape[1:]))
    for start in range(0, len(weight), step):
        for name, rows in round_rows(weight[start : start + step].float()).tensors().items():
            getattr(whole, name)[start : start + step] = rows
    return whole


def _to_int8(rows: Tensor) -> Quantized:
    scales = _row_scales(rows, 127)
    return Quantized(Code.INT8, (rows / scales[:, None]).round_().to(torch.int8).view(torch.uint8), scales)


def _to_fp8(rows: Tensor) -> Quantized:
    scales = _row_scales(rows, torch.finfo(torch.float8_e4m3fn).max)
    codes = (rows / scales[:, None]).to(torch.float8_e4m3fn).view(torch.uint8)
    return Quantized(Code.FP8, codes, scales, rounds_inputs=True)


def _to_int4(rows: Tensor) -> Quantized:
    """Each group's largest weight becomes exactly -8, under a scale of either sign. Those matter most."""
    row_scales, inputs = _row_scales(rows, 1), rows.shape[1]
    groups = pad(rows / row_scales[:, None], (0, -inputs % INT4_GROUP)).unflatten(1, (-1, INT4_GROUP))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    scales = (torch.maximum(high, -low) / 8).clamp(min=_LEAST_GROUP_SCALE).copysign(-low - high).half()
    codes = (groups / scales).round_().add_(8).clamp_(0, 15).flatten(1)[:, :inputs].to(torch.uint8)
    return Quantized(
        Code.INT4, pack(codes, Code.INT4), row_scales, scales[..., 0], None, INT4_GROUP, num_inputs=inputs
    )


def _row_scales(rows: Tensor, largest_code: float) -> Tensor:
    return (rows.abs().amax(1) / largest_code).clamp(min=_LEAST_SCALE)


_METHODS: dict[str, Callable[[Tensor], Quantized]] = {"int8": _to_int8, "fp8": _to_fp8, "int4": _to_int4}
