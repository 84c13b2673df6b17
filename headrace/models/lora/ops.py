"""A back end's operations, with each row's adapter added to every product that has a site."""

from typing import Any

from headrace.models.lora.sites import Sites
from headrace.ops.interface import Choices, Ops, Rows
from headrace.ops.parts import Activation, Weights


class LoraOps:
    """An adapter adds before an activation, a sum over ranks or a cap, so those are no longer fused."""

    def __init__(self, ops: Ops, sites: Sites, embedding: Weights) -> None:
        self._ops, self._sites, self._embedding = ops, sites, embedding

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, table: Weights, scale: float = 1.0) -> Rows:
        if table is not self._embedding:
            return self._ops.embed(table, scale)
        assert self._sites.embedding
        rows = self._ops.add_lora(self._ops.embed(table), None, None, self._sites.embedding)
        return rows if scale == 1 else self._ops.scale(rows, scale)

    def linear(self, x: Rows, norm: Weights | None, matrix: Weights) -> Rows:
        product, site = self._ops.linear(x, norm, matrix), self._sites.of_matrices.get(id(matrix))
        return self._ops.add_lora(product, x, norm, site) if site else product

    def gated_linear(self, x: Rows, norm: Weights | None, matrix: Weights, activation: Activation) -> Rows:
        site = self._sites.of_matrices[id(matrix)]
        last = self._sites.segments[site.first_segment + site.num_segments - 1]
        halves, size = self.linear(x, norm, matrix), (last.output_start + last.outputs) // 2
        gates, values = self._ops.columns(halves, 0, size), self._ops.columns(halves, size, size)
        return self._ops.gate(values, gates, activation)

    def add_linear(self, residual: Rows, x: Rows, matrix: Weights, norm: Weights | None = None) -> Rows:
        return self._ops.add(residual, self._ops.total(self.linear(x, None, matrix)), norm)

    def linear_per_head(self, x: Rows, matrices: Weights, num_passed: int = 0) -> Rows:
        product = self._ops.linear_per_head(x, matrices, num_passed)
        return self._ops.add_lora(product, x, None, self._sites.of_matrices[id(matrices)])

    def mix_experts(
        self, x: Rows, norm: Weights | None, choices: Choices, experts: Weights, activation: Activation
    ) -> Rows:
        sites = self._sites.of_experts[id(experts)]
        return self._ops.mix_experts(x, norm, choices, experts, activation, sites)

    def project_output(self, x: Rows, norm: Weights, matrix: Weights | None, cap: float = 0.0) -> Rows:
        result = self._ops.project_output(x, norm, matrix)
        if matrix is None:
            return result
        assert self._sites.head
        logits = self._ops.add_lora(result, x, norm, self._sites.head)
        return self._ops.soft_cap(logits, cap) if cap else logits
