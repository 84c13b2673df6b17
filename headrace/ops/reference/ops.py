"""The operations of one pass. Rows are [rows, size] tensors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.batch import Batch
from headrace.ops.lora import ExpertSites, Site
from headrace.ops.paged import Cache, PagedAttention, soft_cap
from headrace.ops.parts import Activation, DeltaNet, Heads, Router, Stacked
from headrace.ops.quantized import dense
from headrace.ops.reference import delta_net
from headrace.ops.reference.experts import Choices, mix, route
from headrace.ops.reference.lora import RowAdapters
from headrace.ops.reference.weights import Experts, Matrix, Norm, Rotary, activate, multiply, normalize
from headrace.ops.table import SlotTable


class RowCache(NamedTuple):
    rows: Tensor  # [block * BLOCK_SIZE + position in it, size]
    group: int


class ReferenceOps:
    def __init__(
        self, batch: Batch, table: SlotTable, total: Callable[[Tensor], Tensor], dtype: torch.dtype
    ) -> None:
        self._batch, self._table, self._total, self._dtype = batch, table, total, dtype
        self._paged = PagedAttention(batch, table)
        self._adapters = RowAdapters(table.adapters, self._paged.adapters, dtype)
        self._places = (self._paged.positions + self._paged.rotary_shifts)[:, None].repeat(1, 3)
        if batch.mrope_positions is not None:
            self._places[batch.mrope_rows] = torch.from_numpy(batch.mrope_positions).to(self._places)

    def embed(self, table: Matrix, scale: float = 1.0) -> Tensor:
        rows = table.weight[self._paged.token_ids.clamp(max=len(table.weight) - 1)]
        return dense(rows).to(self._dtype) * scale

    def insert_embeddings(self, residual: Tensor, part: int = 0) -> Tensor:
        rows, embeddings, size = self._batch.embedded_rows, self._batch.embeddings, residual.shape[1]
        if embeddings is not None and part * size < embeddings.shape[1]:
            given = embeddings[:, part * size : (part + 1) * size].to(residual)
            residual[rows] = residual[rows] + given if part else given
        return residual

    def linear(self, x: Tensor, norm: Norm | None, matrix: Matrix | Stacked) -> Tensor:
        if isinstance(matrix, Stacked):
            return torch.cat([self.linear(x, norm, each) for each in matrix.matrices], dim=1)
        return multiply(normalize(x, norm), *matrix)

    def gated_linear(
        self, x: Tensor, norm: Norm | None, matrix: Matrix | Stacked, activation: Activation
    ) -> Tensor:
        gate, up = self.linear(x, norm, matrix).chunk(2, dim=1)
        return activate(gate, up, activation)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix, norm: Norm | None = None) -> Tensor:
        return self.add(residual, self.total(self.linear(x, None, matrix)), norm)

    def linear_per_head(self, x: Tensor, matrices: Tensor, num_passed: int = 0) -> Tensor:
        heads = x.unflatten(1, (len(matrices), -1))
        products = torch.einsum("rhi,hoi->rho", heads[..., num_passed:], matrices)
        return torch.cat([heads[..., :num_passed], products], dim=2).flatten(1)

    def add_lora(self, residual: Tensor, x: Tensor | None, norm: Norm | None, site: Site) -> Tensor:
        return self._adapters.add(residual, self._paged.token_ids if x is None else normalize(x, norm), site)

    def rotate_and_store(self, x: Tensor, heads: Heads, cache: Cache | None) -> Tensor:
        def take(first: int, count: int, norm: Norm | None) -> Tensor:
            part = self.columns(x, first * heads.size, count * heads.size)
            return normalize(part.unflatten(1, (count, heads.size)), norm)

        if cache is not None:
            keys = take(heads.num_heads, heads.num_kv_heads, heads.key_norm)
            values = take(heads.num_heads + heads.num_kv_heads, heads.num_kv_heads, heads.value_norm)
            self._paged.store(cache, self._rotate(keys, heads.rotary), values)
        return self._rotate(take(0, heads.num_heads, heads.query_norm), heads.rotary)

    def store_latent(self, x: Tensor, heads: Heads, cache: Cache) -> None:
        latent = normalize(x[:, None, -heads.latent_size :], heads.key_norm)
        self._paged.store(cache, self._rotate(x[:, None, : -heads.latent_size], heads.rotary), latent)

    def attend(self, queries: Tensor, heads: Heads, cache: Cache) -> Tensor:
        options = heads.scale, heads.window, heads.cap, heads.sinks, heads.hides_first
        return self._paged.attend(queries, cache, *options).flatten(1)

    def recur(self, x: Tensor, net: DeltaNet, cache: delta_net.StateCache) -> Tensor:
        return delta_net.recur(x, net, cache, self._batch, self._table)

    def route(self, x: Tensor, norm: Norm | None, router: Router) -> Choices:
        return route(normalize(x, norm), router, self._adapters)

    def mix_experts(
        self,
        x: Tensor,
        norm: Norm | None,
        choices: Choices,
        experts: Experts,
        activation: Activation,
        sites: ExpertSites | None = None,
    ) -> Tensor:
        return mix(normalize(x, norm), choices, experts, activation, sites, self._adapters)

    def save(self, x: Tensor, cache: RowCache) -> None:
        self._paged.write(cache.rows, x, cache.group)

    def previous(self, cache: RowCache) -> Tensor:
        rows = cache.rows[self._paged.places(cache.group, (self._paged.positions - 1).clamp(min=0))]
        return rows.masked_fill(self._paged.positions[:, None] == 0, 0)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return normalize(x, norm)

    def add(self, residual: Tensor, x: Tensor, norm: Norm | None = None) -> Tensor:
        return residual + normalize(x, norm)

    def scale(self, residual: Tensor, factor: float) -> Tensor:
        return residual * factor

    def soft_cap(self, residual: Tensor, cap: float) -> Tensor:
        return soft_cap(residual, cap)

    def gate(self, residual: Tensor, by: Tensor, activation: Activation) -> Tensor:
        return activate(by, residual, activation)

    def columns(self, x: Tensor, start: int, size: int) -> Tensor:
        return x[:, start : start + size]

    def total(self, residual: Tensor) -> Tensor:
        return self._total(residual)

    def keep_outputs(self, *rows: Tensor) -> tuple[Tensor, ...]:
        kept = torch.zeros(self._batch.num_rows, dtype=torch.bool)
        kept[self._batch.output_rows()] = True
        self._paged.keep(kept)
        self._places, self._adapters = self._places[kept], self._adapters.take(kept)
        return tuple(each[kept] for each in rows)

    def project_output(self, x: Tensor, norm: Norm, matrix: Matrix | None, cap: float = 0.0) -> Tensor:
        return normalize(x, norm) if matrix is None else soft_cap(self.linear(x, norm, matrix), cap)

    def _rotate(self, heads: Tensor, rotary: Rotary) -> Tensor:
        positions = self._places[:, rotary.axes.repeat(2)]
        cos, sin = rotary.table.gather(0, positions)[:, None].chunk(2, dim=2)
        size = rotary.table.shape[1]
        a, b = heads[..., :size].float().chunk(2, dim=2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, heads[..., size:]], dim=2).to(heads.dtype)
