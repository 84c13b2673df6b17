"""The operations in plain torch, on any device. The fast back ends are tested against these."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from headrace.ops import sampling
from headrace.ops.batch import Batch
from headrace.ops.interface import Forward, Geometry, Ops
from headrace.ops.memory import default_host_cache_bytes
from headrace.protocol.blocks import BLOCK_SIZE


class Matrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class ReferenceBackend:
    name = "reference"

    def __init__(self, geometry: Geometry, device: str, dtype: str) -> None:
        self.geometry = geometry
        self.variant = device
        self.dtype = dtype
        self.device = torch.device(device)
        self.torch_dtype: torch.dtype = getattr(torch, dtype)
        self.rotary = geometry.rotary.to(self.device)
        self.block_bytes = (
            2 * BLOCK_SIZE * geometry.num_kv_heads * geometry.head_size * self.torch_dtype.itemsize
        )

    def default_cache_bytes(self) -> int:
        if self.device.type == "cuda":
            return int(0.7 * torch.cuda.mem_get_info(self.device)[0])
        return default_host_cache_bytes()

    def load_norm(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.torch_dtype, copy=True)

    def load_matrix(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Matrix:
        return Matrix(self.load_norm(weight), None if bias is None else self.load_norm(bias))

    def allocate_cache(self, num_blocks: int) -> Tensor:
        shape = (2, num_blocks * BLOCK_SIZE, self.geometry.num_kv_heads, self.geometry.head_size)
        return torch.empty(shape, device=self.device, dtype=self.torch_dtype)

    def compile(self, forward: Callable[[Ops], Tensor]) -> Forward:
        return lambda batch: forward(ReferenceOps(self, batch)).float()

    def sample(self, logits: Tensor, draws: Sequence[sampling.Draw]) -> list[int]:
        return [sampling.sample(row, draw) for row, draw in zip(logits, draws, strict=True)]


class ReferenceOps:
    def __init__(self, backend: ReferenceBackend, batch: Batch) -> None:
        self._backend, self._geometry, self._batch = backend, backend.geometry, batch
        self._contexts: list[Tensor] = []  # per run, the cache slot of each position
        self._counts: list[int] = []  # per run, its rows
        positions, slots, writes = [], [], []
        for start, count, first_unwritten, offset in batch.runs():
            seen = torch.arange(start + count)
            blocks = torch.tensor(batch.blocks[offset : offset + (start + count - 1) // BLOCK_SIZE + 1])
            context = blocks[seen // BLOCK_SIZE] * BLOCK_SIZE + seen % BLOCK_SIZE
            self._contexts.append(context.to(backend.device))
            self._counts.append(count)
            positions.append(seen[start:])
            slots.append(context[max(start, first_unwritten) :])
            writes.append(seen[start:] >= first_unwritten)
        self._positions = torch.cat(positions).to(backend.device)
        self._slots = torch.cat(slots).to(backend.device)
        self._written_rows = torch.cat(writes).nonzero()[:, 0].to(backend.device)

    def embed(self, table: Matrix) -> Tensor:
        ids = torch.tensor(self._batch.token_ids, device=self._backend.device)
        x = table.weight[ids.clamp(min=0)]
        if self._batch.embeddings is not None:
            x[ids < 0] = self._batch.embeddings.to(x)[-1 - ids[ids < 0]]
        return x

    def project_qkv(self, x: Tensor, norm: Tensor, matrix: Matrix, cache: Tensor) -> Tensor:
        geometry = self._geometry
        heads = functional.linear(self._norm(x, norm), *matrix).unflatten(1, (-1, geometry.head_size))
        queries, keys, values = heads.split([geometry.num_heads, *[geometry.num_kv_heads] * 2], dim=1)
        cache[0, self._slots] = self._rotate(keys)[self._written_rows]
        cache[1, self._slots] = values[self._written_rows]
        return self._rotate(queries)

    def attend(self, queries: Tensor, cache: Tensor) -> Tensor:
        out = torch.empty_like(queries)
        runs = zip(*(rows.split(self._counts) for rows in (out, queries, self._positions)), strict=True)
        for (result, run, positions), context in zip(runs, self._contexts, strict=True):
            if len(run):
                keys, values = cache[:, None, context].transpose(2, 3)  # [1, head, position, size]
                visible = torch.arange(len(context), device=context.device) <= positions[:, None]
                result[:] = functional.scaled_dot_product_attention(
                    run.transpose(0, 1)[None],
                    keys,
                    values,
                    visible,
                    scale=self._geometry.attention_scale,
                    enable_gqa=True,
                )[0].transpose(0, 1)
        return out.flatten(1)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        return residual + functional.linear(x, *matrix)

    def gated_linear(self, x: Tensor, norm: Tensor, matrix: Matrix) -> Tensor:
        gate, up = functional.linear(self._norm(x, norm), *matrix).chunk(2, dim=1)
        return functional.silu(gate) * up

    def keep_outputs(self, x: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        kept = torch.zeros(len(x), dtype=torch.bool)
        kept[self._batch.output_rows.tolist()] = True
        self._counts = [int(run.sum()) for run in kept.split(self._counts)]
        self._positions = self._positions[kept]
        return x[kept], queries[kept]

    def project_output(self, x: Tensor, norm: Tensor, matrix: Matrix | None) -> Tensor:
        x = self._norm(x, norm)
        return x if matrix is None else functional.linear(x, *matrix)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return weight * functional.rms_norm(x.float(), x.shape[1:], eps=self._geometry.norm_epsilon).to(
            x.dtype
        )

    def _rotate(self, heads: Tensor) -> Tensor:
        cos, sin = self._backend.rotary[self._positions, None].chunk(2, dim=2)
        a, b = heads.float().chunk(2, dim=2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2).to(heads.dtype)
