"""What a back end provides. Weights, caches and activations are its own types, opaque to the decoder."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import NDArray

from headrace.ops.batch import Batch, Ints, Masks
from headrace.ops.lora import ExpertSites, Site
from headrace.ops.parts import Activation, DeltaNet, Expert, Heads, Router, Stateful, Weights
from headrace.ops.quantized import Weight
from headrace.ops.table import Retention, SlotTable

Cache = Any
Plane = torch.Tensor  # uint8 [blocks, bytes]: a view of one part of a cache, such as a layer's keys
Rows = Any  # [rows of the batch, some size]
Choices = Any  # each row's experts, and their weights


class Ops(Protocol):
    """The operations of one forward pass. A row's result does not depend on the other rows.

    An argument named `residual` may be overwritten, and is not used again. A `norm` of None does nothing.
    """

    def embed(self, table: Weights, scale: float = 1.0) -> Rows:
        """Each token's row of a matrix. An id beyond it, which a draft model can meet, gets any row."""

    def insert_embeddings(self, residual: Rows, part: int = 0) -> Rows:
        """Part 0 of the batch's embeddings replaces its rows. A later part, if it has one, is added."""

    def linear(self, x: Rows, norm: Weights | None, matrix: Weights) -> Rows:
        """matrix(norm(x)). Here and in `gated_linear`, the matrix may be `Stacked`."""

    def gated_linear(self, x: Rows, norm: Weights | None, matrix: Weights, activation: Activation) -> Rows:
        """activation(gate(norm(x)), up(norm(x)))"""

    def add_linear(self, residual: Rows, x: Rows, matrix: Weights, norm: Weights | None = None) -> Rows:
        """residual + norm(total(matrix(x)))"""

    def linear_per_head(self, x: Rows, matrices: Weights, num_passed: int = 0) -> Rows:
        """Each head keeps its first `num_passed` numbers, and its own matrix multiplies the others."""

    def add_lora(self, residual: Rows, x: Rows | None, norm: Weights | None, site: Site) -> Rows:
        """residual + what each row's adapter makes of norm(x), or without `x` of the row's token."""

    def rotate_and_store(self, x: Rows, heads: Heads, cache: Cache | None) -> Rows:
        """`x` begins with [queries | keys | values], or with the queries alone if there is no cache.

        Applies the heads' norms and the rotary, stores keys and values, and returns the queries, which only
        `attend` and `keep_outputs` take. It may overwrite those columns of `x`, and no later ones.
        """

    def store_latent(self, x: Rows, heads: Heads, cache: Cache) -> None:
        """The same for latent attention's one key, which is `x`."""

    def attend(self, queries: Rows, heads: Heads, cache: Cache) -> Rows:
        """Causal attention over each row's blocks. The cache may be an earlier layer's, of the same shape."""

    def recur(self, x: Rows, net: DeltaNet, cache: Cache) -> Rows:
        """A gated delta net, from [queries | keys | values | z | b | a] to its normed and gated heads."""

    def route(self, x: Rows, norm: Weights | None, router: Router) -> Choices:
        """From norm(x)."""

    def mix_experts(
        self,
        x: Rows,
        norm: Weights | None,
        choices: Choices,
        experts: Weights,
        activation: Activation,
        sites: ExpertSites | None = None,
    ) -> Rows:
        """The weighted sum of the chosen experts' results on norm(x), added in the order of the choices."""

    def save(self, x: Rows, cache: Cache) -> None:
        """In a cache of `SavedRows`."""

    def previous(self, cache: Cache) -> Rows:
        """What was saved at the position before each row's, in this pass or earlier. Zeros for the first."""

    def normalize(self, x: Rows, norm: Weights) -> Rows: ...

    def add(self, residual: Rows, x: Rows, norm: Weights | None = None) -> Rows:
        """residual + norm(x)"""

    def scale(self, residual: Rows, factor: float) -> Rows: ...

    def soft_cap(self, residual: Rows, cap: float) -> Rows:
        """Of a result of `project_output`, which stays the pass's result."""

    def gate(self, residual: Rows, by: Rows, activation: Activation) -> Rows:
        """activation(by, residual). `by` is as wide, or has one column."""

    def columns(self, x: Rows, start: int, size: int) -> Rows:
        """It may be a view. So it is a `residual` only of `gate`, and only as the last columns of `x`."""

    def total(self, residual: Rows) -> Rows:
        """The sum over the ranks, where there are several."""

    def keep_outputs(self, *rows: Rows) -> tuple[Rows, ...]:
        """Drops all but the batch's output rows. Once in a pass at most, and nothing is stored after it.

        `rows` are all that are used again. None is a result of `columns`, and each is given once.
        """

    def project_output(self, x: Rows, norm: Weights, matrix: Weights | None, cap: float = 0.0) -> Rows:
        """The pass's result: matrix(norm(x)) under a soft cap, or norm(x) alone."""


# Queues a pass. Its result, [output rows, size] in any float format, is valid until the next is queued.
Forward = Callable[[Batch], torch.Tensor]


class Passes(NamedTuple):
    """A model's, over one cache."""

    logits: Forward
    hidden_states: Forward
    planes: dict[Retention, list[Plane]]  # that cache's memory
    drafts: Forward | None = None  # its prediction head's logits


class Device(Protocol):
    """Does what it is given in order, and may do it later. The arrays that it is given must not change."""

    is_queued: bool  # or else each call does its work before it returns

    def zeros(self, *shape: int) -> torch.Tensor:
        """In int32."""

    def write(self, target: torch.Tensor, values: Ints) -> None:
        """To the front of a vector."""

    def scatter(self, target: torch.Tensor, indices: Ints, values: Ints) -> None:
        """`indices` are distinct, and count through the whole of `target`."""

    def sample(
        self,
        logits: torch.Tensor,
        table: SlotTable,
        batch: Batch,
        masks: Masks | None = None,
        num_top: int | None = None,
        drafting: bool = False,
    ) -> torch.Tensor:
        """A result for each of the batch's output rows: int32 [rows, `result_width(num_top)`].

        A row whose next token is in the table is scored: beside its logprobs, the result has that token's
        rank in place of its id. Any other is sampled as `sampling.py` defines it. The slot then takes the
        sampled tokens, up to the first that differs from its draft. With `drafting` it takes the last as
        its next draft instead.
        """

    def read_back(self, *tensors: torch.Tensor) -> Callable[[], list[NDArray[Any]]]:
        """Queues copies of these int32 or float32 matrices. The result waits for them."""

    def synchronize(self) -> None: ...

    def copy_blocks(
        self, planes: list[Plane], blocks: list[int], host: torch.Tensor, rows: list[int], to_host: bool
    ) -> None:
        """Between blocks and rows of `host`. A row holds a block's bytes of each plane in turn.

        Unlike the other calls, it is for another thread. It runs beside the queue, and returns when done.
        """

    def pin(self, host: torch.Tensor) -> None:
        """Prepares memory for `copy_blocks`, for as long as that tensor lives."""


class Platform(Protocol):
    """What the engine needs of any back end."""

    name: str
    variant: str
    dtype: str
    is_triton: bool

    @property
    def device(self) -> Device: ...

    def default_cache_bytes(self) -> int:
        """The KV memory to take when no size is given. Call it once the weights are loaded."""


class Backend(Platform, Protocol):
    """What the fused decoder needs besides."""

    adapter_dtype: torch.dtype

    def for_other_weights(self) -> "Backend":
        """Loads another checkpoint of the same model, in any thread and into the host's memory."""

    def load_vector(self, values: torch.Tensor) -> Weights:
        """Kept in float32."""

    def load_norm(self, weight: torch.Tensor, epsilon: float) -> Weights:
        """An RMS norm."""

    def load_rotary(self, table: torch.Tensor, axes: torch.Tensor | None = None) -> Weights:
        """`table` is float32 [position, cos | sin], and may cover only the front of a head.

        A row's position in it is the token's, plus its slot's `rotary_shift`. An M-RoPE row has
        three instead, and `axes` says which of them each frequency takes; without it, the first.
        """

    def load_matrix(self, weight: Weight, bias: torch.Tensor | None = None, gated: bool = False) -> Weights:
        """A quantized one stays packed. A gated one has the gate's rows, then as many up rows."""

    def load_per_head(self, weights: torch.Tensor) -> Weights:
        """[heads, outputs, inputs]"""

    def load_experts(self, count: int, read: Callable[[int], Expert], has_sites: bool = False) -> Weights:
        """One at a time, so that loading needs little spare memory. `has_sites`: they take adapters."""

    def block_bytes(self, part: Stateful) -> int:
        """Of one block of its cache. A delta net's block is one snapshot."""

    def slot_bytes(self, part: Stateful) -> int:
        """What its cache takes for each slot besides: a delta net's running state."""

    def allocate_cache(self, part: Stateful, num_blocks: int, table: SlotTable) -> Cache:
        """Its blocks are named by `table.blocks[table.groups.index(part.retention)]`."""

    def planes(self, part: Stateful, cache: Cache, num_blocks: int) -> list[Plane]:
        """All that a sequence needs of the cache's blocks to resume from them."""

    def compile(self, forward: Callable[[Ops], Rows], table: SlotTable, is_hot: bool = False) -> Forward:
        """`is_hot` marks the pass that most steps run."""
