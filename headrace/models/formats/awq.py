"""AWQ's `gemm` layout. Its tensors have the inputs first, and a word holds eight outputs, out of order."""

import torch

from headrace.models.formats.scales import SCALE_DTYPES, scaled
from headrace.models.formats.stored import ALL, Stored
from headrace.models.formats.words import as_bytes, as_zeros, count_words
from headrace.ops.quantized import Code, Quantized

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # of a word's outputs


def read(stored: Stored) -> Quantized:
    outputs, num_groups = stored.outputs, stored.length("scales")
    num_words = count_words(outputs, Code.INT4)
    scales = stored.read("scales", SCALE_DTYPES, num_groups, outputs)
    zeros = as_zeros(stored.read("qzeros", ("int32",), num_groups, num_words), Code.INT4)
    rows = torch.arange(outputs, device=scales.device)
    nibbles = rows // 8 * 8 + rows.new_tensor(_NIBBLES)[rows % 8]

    start, stop, _ = stored.rows.indices(outputs)
    own_words = slice(start // 8, count_words(stop, Code.INT4))
    pairs = as_bytes(stored.read("qweight", ("int32",), stored.inputs, num_words, part=(ALL, own_words)))
    if stored.inputs % 2:
        pairs = torch.nn.functional.pad(pairs, (0, 0, 0, 1))
    # From two outputs in a byte to two inputs: those of all the low nibbles, then those of the high ones.
    even, odd = pairs[0::2], pairs[1::2]
    codes = torch.cat([even & 15 | odd << 4, even >> 4 | odd & 240], dim=1).T.contiguous()
    own = nibbles[stored.rows] - 8 * own_words.start
    codes = codes.index_select(0, own // 2 + own % 2 * pairs.shape[1])
    return scaled(stored, Code.INT4, codes, scales.T, zeros.T[nibbles])
