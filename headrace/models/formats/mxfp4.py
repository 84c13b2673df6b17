"""gpt-oss's experts: FP4 in groups of 32, each with a power of two."""

from dataclasses import replace

from headrace.models.formats.scales import read_scales, scaled
from headrace.models.formats.stored import Stored
from headrace.ops.quantized import Code, Quantized

_GROUP = 32


def read(stored: Stored) -> Quantized:
    stored = replace(stored, is_transposed=False)  # unlike their unquantized form
    shape = stored.outputs, -(-stored.inputs // _GROUP), _GROUP // 2
    codes = stored.read("blocks", ("uint8",), *shape, part=(stored.rows,)).flatten(1)
    return scaled(stored, Code.FP4, codes, read_scales(stored, "scales"))
