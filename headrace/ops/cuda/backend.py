"""The fused decoder's operations on Triton. Weights and caches are laid out as the reference's are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from headrace.ops.batch import Batch
from headrace.ops.cuda import attention, matmul
from headrace.ops.cuda.activation import gate
from headrace.ops.cuda.graphs import Graphs
from headrace.ops.cuda.layout import Layout, flatten, upload
from headrace.ops.cuda.norm import norm as rms_norm
from headrace.ops.cuda.rotary import rotate_and_store
from headrace.ops.cuda.sampling import draw
from headrace.ops.interface import Forward, Geometry, Heads, Ops
from headrace.ops.paged import Cache, soft_cap
from headrace.ops.reference import Matrix, ReferenceBackend
from headrace.ops.sampling import Draw


class CudaBackend(ReferenceBackend):
    name = "cuda"
    is_triton = True

    def __init__(
        self,
        geometry: Geometry,
        device: str,
        dtype: str,
        repeatable: bool,
        graph_limits: tuple[int, int] | None,
    ) -> None:
        """`graph_limits` are the most rows and the longest context of a graph."""
        super().__init__(geometry, device, dtype)
        self.variant = "repeatable" if repeatable else "cublas"
        self.linear: Callable[..., Tensor] = matmul.linear if repeatable else functional.linear
        self._graph_limits = graph_limits

    def compile(self, forward: Callable[[Ops], Tensor], decodes: bool = False) -> Forward:
        def run(layout: Layout, embeddings: Tensor | None = None) -> Tensor:
            return forward(CudaOps(self, layout, embeddings))

        graphs = Graphs(run, self.device, *self._graph_limits) if decodes and self._graph_limits else None
        tile_rows = attention.tile_rows(self.geometry.num_heads // self.geometry.num_kv_heads)

        def run_batch(batch: Batch) -> Tensor:
            if graphs and graphs.takes(batch):
                out = graphs.run(batch)
            else:
                flat = flatten(batch, tile_rows)
                layout = flat.layout(upload(flat.numbers, self.device))
                if batch.sampled_ids is not None:
                    layout.token_ids.copy_(batch.sampled_ids)
                out = run(layout, batch.embeddings)
            return out.to(torch.float32, copy=True)  # the engine holds one step's while the next runs

        return run_batch

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return draw(logits, draws).tolist()


@dataclass(slots=True)
class Hidden:
    """The residual, and a branch that the next norm's kernel will add to it."""

    residual: Tensor
    branch: Tensor | None = None


class CudaOps:
    def __init__(self, backend: CudaBackend, layout: Layout, embeddings: Tensor | None) -> None:
        self._backend, self._geometry, self._linear = backend, backend.geometry, backend.linear
        self._layout, self._embeddings = layout, embeddings
        self._kept: Tensor | None = None

    def embed(self, table: Matrix) -> Hidden:
        ids = self._layout.token_ids
        x = table.weight.index_select(0, ids.clamp(min=0))
        if self._geometry.embedding_scale != 1:
            x *= self._geometry.embedding_scale
        if self._embeddings is not None:
            given = self._embeddings.to(x).index_select(0, (-1 - ids).clamp(min=0))
            x = torch.where(ids[:, None] < 0, given, x)
        return Hidden(x)

    def project_qkv(self, x: Hidden, norm: Tensor, matrix: Matrix, heads: Heads, cache: Cache) -> Tensor:
        qkv = self._linear(self._norm(x, norm), *matrix)
        return rotate_and_store(qkv, heads, cache, self._layout, self._geometry)

    def attend(self, queries: Tensor, heads: Heads, cache: Cache) -> Tensor:
        scale, cap = self._geometry.attention_scale, self._geometry.score_cap
        out = attention.attend(queries, cache, self._layout, scale, heads.window, cap).flatten(1)
        return out if self._kept is None else out.index_select(0, self._kept)

    def add_linear(self, residual: Hidden, x: Tensor, matrix: Matrix, norm: Tensor | None) -> Hidden:
        assert residual.branch is None
        x = self._backend.total(self._linear(x, *matrix))
        return Hidden(residual.residual, x if norm is None else self._norm(Hidden(x), norm))

    def gated_linear(self, x: Hidden, norm: Tensor, matrix: Matrix) -> Tensor:
        return gate(self._linear(self._norm(x, norm), *matrix), self._geometry.gelu)

    def keep_outputs(self, x: Hidden, queries: Tensor) -> tuple[Hidden, Tensor]:
        """Attention's tiles cover every row, so its result is cut down instead of its queries."""
        if len(self._layout.output_rows) == len(queries):
            return x, queries
        self._kept = self._layout.output_rows
        return Hidden(x.residual.index_select(0, self._kept)), queries

    def project_output(self, x: Hidden, norm: Tensor, matrix: Matrix | None) -> Tensor:
        normed = self._norm(x, norm)
        return normed if matrix is None else soft_cap(self._linear(normed, *matrix), self._geometry.logit_cap)

    def _norm(self, x: Hidden, weight: Tensor) -> Tensor:
        branch, x.branch = x.branch, None
        return rms_norm(x.residual, weight, self._geometry.norm_epsilon, branch)
