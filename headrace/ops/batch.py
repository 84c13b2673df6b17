"""One step's input and result, as flat arrays. The tokens and blocks themselves are in the slot table."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Ints = NDArray[np.int32]

# The rows of one slot in a pass. csrc/interface.h mirrors it.
RUN = np.dtype(
    [
        ("slot", np.int32),
        ("offset", np.int32),  # the first row's position, less the slot's length: -1 to decode
        ("count", np.int32),  # of rows, at least 1. One at or beyond the slot's length takes a draft
        ("num_outputs", np.int32),  # how many of its last rows give logits or hidden states
        ("first_unwritten", np.int32),  # positions before it are computed, not stored: their block is shared
    ]
)

# In place of a token in a step's result.
INVALID_LOGITS = -1  # they had a NaN, or no finite peak
NO_TOKEN = -2  # the row followed a draft that was rejected


@dataclass(frozen=True, slots=True)
class Batch:
    runs: NDArray[np.void]  # RUN; at least one, and at most one for each slot
    longest: int  # no run's context is longer
    # The rows, ascending, whose input is a row of `embeddings` and not their token's embedding.
    embedded_rows: Ints | None = None
    embeddings: "Tensor | None" = None  # float32 [those rows, parts * hidden size]
    # The rows, ascending, with M-RoPE positions: a row of `mrope_positions` has time, height and width.
    mrope_rows: Ints | None = None
    mrope_positions: Ints | None = None

    @property
    def num_rows(self) -> int:
        return int(self.runs["count"].sum())

    @property
    def num_outputs(self) -> int:
        return int(self.runs["num_outputs"].sum())

    def output_rows(self) -> Ints:
        counts = self.runs["num_outputs"]
        skipped = (self.runs["count"] - counts).cumsum(dtype=np.int32)
        rows: Ints = np.arange(self.num_outputs, dtype=np.int32) + skipped.repeat(counts)
        return rows


class Masks(NamedTuple):
    """The tokens that grammars allow."""

    of_row: Ints  # for each output row, its row of `bits`, or -1
    bits: NDArray[np.uint8]  # a bit for each token, the lowest first; at least the vocabulary's


class Logprobs(NamedTuple):
    """Of the model's own distribution, before bias, penalties and filters."""

    chosen: float
    top: list[tuple[int, float]]


class Score(NamedTuple):
    """The same for a token of the prompt."""

    chosen: float
    top: list[tuple[int, float]]
    rank: int  # 1 for the likeliest


def result_width(num_top: int | None) -> int:
    """A result's row is the token, then optionally its logprob, the top ids and their logprobs."""
    return 1 if num_top is None else 2 + 2 * num_top


def read_logprobs(row: Ints, count: int) -> Logprobs:
    """From a row of a result, with at most `count` of its alternatives."""
    ids, logprobs = row[2:].reshape(2, -1)[:, :count]
    top = list(zip(ids.tolist(), logprobs.view(np.float32).tolist(), strict=True))
    return Logprobs(float(row[1].view(np.float32)), top)


def read_score(row: Ints, count: int) -> Score:
    return Score(*read_logprobs(row, count), rank=int(row[0]))
