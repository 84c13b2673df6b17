"""The operations of one pass. What they queue depends on its shape alone, so a graph can hold them."""

from typing import TYPE_CHECKING

from torch import Tensor

from headrace.ops.cuda import delta_net, delta_plan, matmul, quantized_matmul, rotary, routing
from headrace.ops.cuda.activation import gate, soft_cap
from headrace.ops.cuda.attention import Attention
from headrace.ops.cuda.experts import choose_tile, mix
from headrace.ops.cuda.graphs import Shape
from headrace.ops.cuda.layout import lay_out
from headrace.ops.cuda.lora import RowAdapters
from headrace.ops.cuda.norm import Rows
from headrace.ops.cuda.packing import Packed
from headrace.ops.cuda.products import Products
from headrace.ops.cuda.rows import gather, scatter
from headrace.ops.lora import ExpertSites, Site
from headrace.ops.paged import Cache
from headrace.ops.parts import Activation, DeltaNet, Heads, Router, Stacked
from headrace.ops.reference.ops import RowCache
from headrace.ops.reference.weights import Experts, Matrix, Norm, Rotary
from headrace.protocol.blocks import BLOCK_SIZE

if TYPE_CHECKING:
    from headrace.ops.cuda.backend import CudaForward


class CudaOps:
    """Padding rows may hold anything, NaN too."""

    def __init__(self, owner: "CudaForward", shape: Shape) -> None:
        self._owner, self._shape, self._repeatable = owner, shape, owner.backend.repeatable
        self._products = Products(self._repeatable, owner.backend.rounds_inputs)
        self._delta_plans: dict[int, delta_plan.Plan] = {}  # by the convolution's width
        self._lay_out(shape.num_rows, only_outputs=False)

    def embed(self, table: Matrix, scale: float = 1.0) -> Rows:
        weight, ids = table.weight, self._layout.token_ids
        if isinstance(weight, Packed):
            return Rows(quantized_matmul.embed(weight, ids, scale, self._owner.backend.torch_dtype))
        assert isinstance(weight, Tensor)
        return Rows(gather(weight, ids, scale))

    def insert_embeddings(self, residual: Rows, part: int = 0) -> Rows:
        self._owner.images.insert(x := residual.take(), part)
        return Rows(x)

    def linear(self, x: Rows, norm: Norm | None, matrix: Matrix | Stacked) -> Rows:
        return Rows(self._products.linear(x, norm, matrix))

    def gated_linear(
        self, x: Rows, norm: Norm | None, matrix: Matrix | Stacked, activation: Activation
    ) -> Rows:
        return self._products.gated(x, norm, matrix, activation)

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix, norm: Norm | None = None) -> Rows:
        return self.add(residual, self.total(self.linear(x, None, matrix)), norm)

    def linear_per_head(self, x: Rows, matrices: Tensor, num_passed: int = 0) -> Rows:
        return Rows(matmul.linear_per_head(x.read(), matrices, num_passed, self._products.tiles(matrices)))

    def add_lora(self, residual: Rows, x: Rows | None, norm: Norm | None, site: Site) -> Rows:
        inputs = self._layout.token_ids if x is None else x.read(norm)
        return Rows(self._adapters().add(residual.take(), inputs, site))

    def rotate_and_store(self, x: Rows, heads: Heads, cache: Cache | None) -> Rows:
        return Rows(rotary.rotate_and_store(x.read(), heads, cache, self._angles(heads.rotary), self._layout))

    def store_latent(self, x: Rows, heads: Heads, cache: Cache) -> None:
        rotary.store_latent(x.read(), heads, cache, self._angles(heads.rotary), self._layout)

    def attend(self, queries: Rows, heads: Heads, cache: Cache) -> Rows:
        by_head = queries.read().unflatten(1, (heads.num_heads, heads.size))
        options = (
            heads.scale,
            heads.window,
            heads.cap,
            heads.sinks,
            heads.hides_first,
            heads.latent_size > 0,
        )
        return Rows(self._attention.attend(by_head, cache, *options).flatten(1))

    def recur(self, x: Rows, net: DeltaNet, cache: delta_plan.StateCache) -> Rows:
        if net.width not in self._delta_plans:
            runs, table, num_rows = self._layout.runs, self._owner.table, self._shape.num_rows
            self._delta_plans[net.width] = delta_plan.make_plan(runs, table, cache, num_rows, net.width)
        return Rows(delta_net.recur(x.read(), net, cache, self._delta_plans[net.width]))

    def route(self, x: Rows, norm: Norm | None, router: Router) -> routing.Choices:
        add_lora = self._adapters().add if router.site else None
        return routing.route(x.read(norm), router, self._layout.num_live, self._repeatable, add_lora)

    def mix_experts(
        self,
        x: Rows,
        norm: Norm | None,
        choices: routing.Choices,
        experts: Experts,
        activation: Activation,
        sites: ExpertSites | None = None,
    ) -> Rows:
        rows = x.read(norm)
        tile = choose_tile(choices, rows.dtype, self._products.tiles(rows))
        rounds_inputs, adapters = self._products.rounds_inputs, self._adapters() if sites else None
        return Rows(mix(rows, choices, experts, activation, tile, rounds_inputs, sites, adapters))

    def save(self, x: Rows, cache: RowCache) -> None:
        scatter(cache.rows, self._layout.places[cache.group], x.read())

    def previous(self, cache: RowCache) -> Rows:
        return Rows(gather(cache.rows, self._layout.previous_places[cache.group]))

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        return Rows(x.normalize(norm))

    def add(self, residual: Rows, x: Rows, norm: Norm | None = None) -> Rows:
        return Rows(residual.read(), x.lend(), norm)

    def scale(self, residual: Rows, factor: float) -> Rows:
        return residual.times(factor)

    def soft_cap(self, residual: Rows, cap: float) -> Rows:
        soft_cap(residual.read(), cap)
        return residual

    def gate(self, residual: Rows, by: Rows, activation: Activation) -> Rows:
        return Rows(gate(by.read(), residual.read(), activation))

    def columns(self, x: Rows, start: int, size: int) -> Rows:
        return Rows(x.lend()[:, start : start + size])

    def total(self, residual: Rows) -> Rows:
        return Rows(self._owner.backend.total(residual.take()))

    def keep_outputs(self, *rows: Rows) -> tuple[Rows, ...]:
        self._lay_out(self._shape.num_outputs, only_outputs=True)
        return tuple(Rows(gather(each.read(), self._layout.batch_rows)) for each in rows)

    def project_output(self, x: Rows, norm: Norm, matrix: Matrix | None, cap: float = 0.0) -> Rows:
        num_rows, size = x.values.shape
        out = self._owner.allocate_result(size if matrix is None else len(matrix.weight))[:num_rows]
        if matrix is None:
            return Rows(x.normalize(norm, out))
        self._products.linear(x, norm, matrix, out)
        if cap:
            soft_cap(out, cap)
        return Rows(out)

    def _lay_out(self, num_rows: int, only_outputs: bool) -> None:
        table = self._owner.table
        self._layout = lay_out(self._owner.runs, table, num_rows, only_outputs)
        longest = table.blocks.shape[2] * BLOCK_SIZE
        self._attention = Attention(self._layout.runs, table, longest, self._repeatable)
        self._known_angles: dict[int, Tensor] = {}
        self._listed_adapters: RowAdapters | None = None

    def _adapters(self) -> RowAdapters:
        if self._listed_adapters is None:
            table, dtype = self._owner.table.adapters, self._owner.backend.adapter_dtype
            self._listed_adapters = RowAdapters(table, self._layout.adapters, dtype, self._repeatable)
        return self._listed_adapters

    def _angles(self, table: Rotary) -> Tensor:
        if id(table) not in self._known_angles:
            places = self._owner.images.places
            self._known_angles[id(table)] = rotary.look_up_angles(table, self._layout, places)
        return self._known_angles[id(table)]
