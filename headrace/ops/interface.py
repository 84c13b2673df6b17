"""What a back end provides. Weights, caches and activations are its own types, opaque to the decoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from headrace.ops.batch import Batch
from headrace.ops.sampling import Draw

Weights = Any
Cache = Any
Rows = Any


@dataclass(frozen=True, slots=True)
class Geometry:
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_epsilon: float
    attention_scale: float
    rotary: torch.Tensor  # float32 [position, cos | sin]


class Ops(Protocol):
    """The operations of one forward pass."""

    def embed(self, table: Weights) -> Rows:
        """Each row's embedding."""

    def project_qkv(self, x: Rows, norm: Weights, matrix: Weights, cache: Cache) -> Rows:
        """Norm, projection and rotary. Stores the keys and values, and returns the queries."""

    def attend(self, queries: Rows, cache: Cache) -> Rows:
        """Causal attention over each row's blocks."""

    def add_linear(self, residual: Rows, x: Rows, matrix: Weights) -> Rows:
        """residual + matrix(x)"""

    def gated_linear(self, x: Rows, norm: Weights, matrix: Weights) -> Rows:
        """silu(gate(norm(x))) * up(norm(x))"""

    def keep_outputs(self, x: Rows, queries: Rows) -> tuple[Rows, Rows]:
        """Drops all but the batch's output rows, for the rest of the pass."""

    def project_output(self, x: Rows, norm: Weights, matrix: Weights | None) -> Rows:
        """matrix(norm(x)), or norm(x) alone."""


Forward = Callable[[Batch], torch.Tensor]


class Backend(Protocol):
    name: str
    variant: str
    dtype: str
    block_bytes: int  # of one KV block in one layer

    def default_cache_bytes(self) -> int:
        """The KV memory to take when no size is given. Call it once the weights are loaded."""

    def load_norm(self, weight: torch.Tensor) -> Weights: ...

    def load_matrix(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, gated: bool = False
    ) -> Weights:
        """`weight` is [outputs, inputs]. A gated matrix has the gate's rows, then as many up rows."""

    def allocate_cache(self, num_blocks: int) -> Cache: ...

    def compile(self, forward: Callable[[Ops], Rows]) -> Forward:
        """The result returns float32 [output rows, size], which is valid until the next pass."""

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[int]:
        """One token per row, as `sampling.sample` defines it."""
