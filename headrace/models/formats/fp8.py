"""FP8 with a scale for the tensor, for each row or for each block."""

from headrace.models.formats.scales import read_scales, scaled
from headrace.models.formats.stored import Stored
from headrace.ops.quantized import Code, Quantized


def read(stored: Stored) -> Quantized:
    codes = stored.read_codes("weight", "float8_e4m3fn", stored.inputs)
    role = "weight_scale_inv" if "weight_scale_inv" in stored else "weight_scale"  # either multiplies
    return scaled(stored, Code.FP8, codes, read_scales(stored, role))
