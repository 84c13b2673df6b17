"""Unsigned integers of 4 or 8 bits in int32 words, the first in the low bits."""

import torch
from torch import Tensor

from headrace.ops.quantized import Code


def count_words(count: int, code: Code) -> int:
    return -(-count * code.bits // 32)


def code_of(num_words: int, count: int) -> Code:
    """Of `count` numbers in so many words. A checkpoint's modules can differ in it."""
    is_8_bits = num_words == count_words(count, Code.INT8) != count_words(count, Code.INT4)
    return Code.INT8 if is_8_bits else Code.INT4


def as_bytes(words: Tensor) -> Tensor:
    # Flat, since a matrix of one column counts as contiguous with any strides.
    return words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)


def as_codes(words: Tensor, code: Code) -> Tensor:
    """They are stored with half their range added, as `Code.INT4` is."""
    return as_bytes(words) ^ 128 if code == Code.INT8 else as_bytes(words)


def as_zeros(words: Tensor, code: Code, offset: int = 0) -> Tensor:
    """int8, one for each number. `offset` is added to them, and wraps."""
    numbers = as_bytes(words)
    if code == Code.INT8:
        return ((numbers + offset) ^ 128).view(torch.int8)
    numbers = torch.stack([numbers, numbers >> 4], dim=2).flatten(1)
    return ((numbers + offset) & 15).view(torch.int8) - 8
