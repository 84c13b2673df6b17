"""How the sampler's kernels read an output row's description, and its slot's state."""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from headrace.ops import table

ROW = np.dtype(
    [
        ("slot", np.int32),
        ("ahead", np.int32),  # the row gives the token that lies this far beyond the slot's length
        ("num_drafts", np.int32),  # the `ahead` of its run's last row
        ("mask", np.int32),  # its row of `Masks.bits`, or -1
    ]
)

# A kernel can read a global only if it is a constexpr.
MAX_DRAFTS = tl.constexpr(table.MAX_DRAFTS)
PER_OUTPUT = tl.constexpr(table.PER_OUTPUT)
STATE_WORDS = tl.constexpr(table.STATE.itemsize // 4)


class Row(NamedTuple):
    slot: tl.tensor  # int64, since it multiplies the table's strides
    ahead: tl.tensor
    num_drafts: tl.tensor
    mask: tl.tensor


class State(NamedTuple):
    """Mirrors the fields of `table.STATE` that sampling needs, which come first."""

    length: tl.tensor
    top_k: tl.tensor
    temperature: tl.tensor
    top_p: tl.tensor
    min_p: tl.tensor
    repetition_penalty: tl.tensor
    has_bias: tl.tensor
    wants_logprobs: tl.tensor
    seed: tl.tensor
    presence_penalty: tl.tensor
    frequency_penalty: tl.tensor


@triton.jit
def load_row(rows: tl.tensor, index: tl.tensor) -> Row:
    words = rows + 4 * index
    return Row(tl.load(words).to(tl.int64), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3))


@triton.jit
def load_state(states: tl.tensor, slot: tl.tensor) -> State:
    words = states + slot * STATE_WORDS
    floats = words.to(tl.pointer_type(tl.float32))
    return State(
        tl.load(words),
        tl.load(words + 1),
        tl.load(floats + 2),
        tl.load(floats + 3),
        tl.load(floats + 4),
        tl.load(floats + 5),
        tl.load(words + 6) != 0,
        tl.load(words + 7) != 0,
        tl.load((words + 8).to(tl.pointer_type(tl.uint64))),
        tl.load((words + 10).to(tl.pointer_type(tl.float64))),
        tl.load((words + 12).to(tl.pointer_type(tl.float64))),
    )


@triton.jit
def has_penalty(state: State) -> tl.tensor:
    return (state.repetition_penalty != 1) | (state.presence_penalty != 0) | (state.frequency_penalty != 0)
