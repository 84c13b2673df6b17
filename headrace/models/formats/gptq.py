"""GPTQ in 4 or 8 bits. Its tensors have the inputs first, and a word holds neighbouring inputs."""

from headrace.models.formats.scales import SCALE_DTYPES, scaled
from headrace.models.formats.stored import ALL, Stored
from headrace.models.formats.words import as_codes, as_zeros, code_of, count_words
from headrace.ops.quantized import Quantized


def read(stored: Stored) -> Quantized:
    outputs, inputs, num_groups = stored.outputs, stored.inputs, stored.length("scales")
    code = code_of(stored.length("qweight"), inputs)
    words = stored.read("qweight", ("int32",), count_words(inputs, code), outputs, part=(ALL, stored.rows))
    scales = stored.read("scales", SCALE_DTYPES, num_groups, outputs)
    zero_words = stored.read("qzeros", ("int32",), num_groups, count_words(outputs, code))
    zeros = as_zeros(zero_words, code, stored.scheme.zero_offset)[:, :outputs]
    has_groups = "g_idx" in stored or stored.scheme.has_act_order
    groups = stored.read("g_idx", ("int32", "int64"), inputs).int() if has_groups else None
    return scaled(stored, code, as_codes(words.T, code), scales.T, zeros.T, groups=groups)
