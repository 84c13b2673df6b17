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
    embedding_scale: float = 1.0
    gelu: bool = False  # its tanh approximation, in place of silu
    # Attention's scores, and the logits, become cap * tanh(x / cap). 0 leaves them as they are.
    score_cap: float = 0.0
    logit_cap: float = 0.0


@dataclass(frozen=True, slots=True)
class Heads:
    """How one layer's heads treat positions."""

    rotary: Weights
    window: int = 0  # how many positions a query sees, its own included; 0 for all
    norms: Weights | None = None  # of each query head, then of each key head, before the rotary


class Ops(Protocol):
    """The operations of one forward pass."""

    def embed(self, table: Weights) -> Rows:
        """Each row's embedding."""

    def project_qkv(self, x: Rows, norm: Weights, matrix: Weights, heads: Heads, cache: Cache) -> Rows:
        """Norm, projection and rotary. Stores the keys and values, and returns the queries."""

    def attend(self, queries: Rows, heads: Heads, cache: Cache) -> Rows:
        """Causal attention over each row's blocks."""

    def add_linear(self, residual: Rows, x: Rows, matrix: Weights, norm: Weights | None) -> Rows:
        """residual + norm(matrix(x)), or residual + matrix(x)"""

    def gated_linear(self, x: Rows, norm: Weights, matrix: Weights) -> Rows:
        """activation(gate(norm(x))) * up(norm(x))"""

    def keep_outputs(self, x: Rows, queries: Rows) -> tuple[Rows, Rows]:
        """Drops all but the batch's output rows, for the rest of the pass."""

    def project_output(self, x: Rows, norm: Weights, matrix: Weights | None) -> Rows:
        """matrix(norm(x)), or norm(x) alone."""


Forward = Callable[[Batch], torch.Tensor]


class Device(Protocol):
    """What the engine needs of any back end."""

    name: str
    variant: str
    dtype: str
    is_triton: bool

    def default_cache_bytes(self) -> int:
        """The KV memory to take when no size is given. Call it once the weights are loaded."""

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[int]:
        """One token per row, as `sampling.sample` defines it."""


class Backend(Device, Protocol):
    """What the fused decoder needs besides."""

    block_bytes: int  # of one KV block in one layer

    def load_norm(self, weight: torch.Tensor) -> Weights: ...

    def load_rotary(self, table: torch.Tensor) -> Weights:
        """`table` is float32 [position, cos | sin]. It may cover only the front of a head."""

    def load_matrix(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, gated: bool = False
    ) -> Weights:
        """`weight` is [outputs, inputs]. A gated matrix has the gate's rows, then as many up rows."""

    def allocate_cache(self, num_blocks: int) -> Cache: ...

    def compile(self, forward: Callable[[Ops], Rows], decodes: bool = False) -> Forward:
        """The result returns float32 [output rows, size], which is valid until the next pass.

        `decodes` marks the pass that most steps run.
        """
