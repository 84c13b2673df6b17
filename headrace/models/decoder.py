"""The fused decoder: an embedding, the layers that a family names, and a head."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

from headrace.models.layers.base import AttentionSublayer, Layer, Pass
from headrace.models.layers.prediction_head import PredictionHead
from headrace.models.lora.ops import LoraOps
from headrace.models.lora.sites import Segment, Sites
from headrace.models.source import Source
from headrace.models.sparsity import DENSE, Sparsity
from headrace.ops.interface import Backend, Cache, Ops, Passes, Plane, Rows
from headrace.ops.parts import Stateful, Weights
from headrace.ops.table import Retention, SlotTable


class Caches(NamedTuple):
    of_parts: list[Cache]  # in the order of `Decoder.cached_parts`
    planes: dict[Retention, list[Plane]]


@dataclass(frozen=True, slots=True)
class Decoder:
    backend: Backend
    embedding: Weights
    layers: list[Layer]
    norm: Weights
    head: Weights
    num_layer_products: int  # a token's multiplications in the layers' matrices
    num_head_products: int
    sparsity: Sparsity = DENSE
    embedding_scale: float = 1.0
    front: Layer = ()  # before the first layer
    num_deep_features: int = 0  # so many of the first layers are followed by an image's further features
    logits_norm: Weights | None = None  # in place of `norm`, where the logits are scaled
    logit_cap: float = 0.0
    prediction_head: PredictionHead | None = None
    sites: Sites | None = None  # if it takes adapters

    def forward(self, ops: Ops, caches: dict[Stateful, Cache], logits: bool = True) -> Rows:
        """Logits or final hidden states, for the batch's output rows."""
        ops = self._with_adapters(ops)
        needs_all_rows = self.prediction_head or self.num_deep_features >= len(self.layers)
        run = Pass(ops, caches, None if needs_all_rows else self.cached_parts[-1])
        x = self._embed(ops)  # [rows, hidden]
        for depth, layer in enumerate([self.front, *self.layers]):
            for sublayer in layer:
                x = sublayer(run, x)
            if 0 < depth <= self.num_deep_features:
                x = ops.insert_embeddings(x, depth)
        if self.prediction_head:
            self.prediction_head.follow(run, self._embed(ops), ops.normalize(x, self.norm))
        (x,) = run.keep_outputs(x)
        if not logits:
            return ops.project_output(x, self.norm, None)
        norm = self.norm if self.logits_norm is None else self.logits_norm
        return ops.project_output(x, norm, self.head, self.logit_cap)

    def draft(self, ops: Ops, caches: dict[Stateful, Cache]) -> Rows:
        """The prediction head's logits."""
        assert self.prediction_head
        run = Pass(ops := self._with_adapters(ops), caches)
        (x,) = run.keep_outputs(self.prediction_head.draft(run, self._embed(ops)))
        return ops.project_output(x, self.prediction_head.norm, self.head, self.logit_cap)

    def _with_adapters(self, ops: Ops) -> Ops:
        return cast(Ops, LoraOps(ops, self.sites, self.embedding)) if self.sites else ops

    def _embed(self, ops: Ops) -> Rows:
        return ops.insert_embeddings(ops.embed(self.embedding, self.embedding_scale))

    @property
    def cached_parts(self) -> list[Stateful]:
        parts = [each.cached for layer in self.layers for each in layer if each.cached]
        head = self.prediction_head
        return [*parts, head.saved, head.attention.heads] if head else parts

    @property
    def block_bytes(self) -> dict[Retention, int]:
        """For each group of layers."""
        totals = Counter[Retention]()
        for part in self.cached_parts:
            totals[part.retention] += self.backend.block_bytes(part)
        return dict(sorted(totals.items()))

    @property
    def slot_bytes(self) -> int:
        return sum(map(self.backend.slot_bytes, self.cached_parts))

    @property
    def even_position(self) -> float:
        """The position at which a token's attention takes as many multiplications as its matrix products."""
        heads = [each.heads for layer in self.layers for each in layer if isinstance(each, AttentionSublayer)]
        per_position = sum(each.num_heads * (each.size + each.value_size) for each in heads)
        return self.num_layer_products / max(per_position, 1)

    @property
    def draft_share(self) -> float:
        """The weights that a pass of the prediction head reads, over those of the model's."""
        assert self.prediction_head
        whole = self.num_layer_products + self.num_head_products
        return (self.prediction_head.num_products + self.num_head_products) / whole

    def compile(self, num_blocks: dict[Retention, int], table: SlotTable) -> Passes:
        """Over one new cache."""
        return self.compile_over(self.allocate_caches(num_blocks, table), table)

    def allocate_caches(self, num_blocks: dict[Retention, int], table: SlotTable) -> Caches:
        caches = Caches([], {})
        for part in self.cached_parts:
            count = num_blocks[part.retention]
            caches.of_parts.append(cache := self.backend.allocate_cache(part, count, table))
            caches.planes.setdefault(part.retention, []).extend(self.backend.planes(part, cache, count))
        return caches

    def compile_over(self, allocated: Caches, table: SlotTable) -> Passes:
        """They may be those of another version of the weights."""
        backend, caches = self.backend, dict(zip(self.cached_parts, allocated.of_parts, strict=True))
        return Passes(
            backend.compile(partial(self.forward, caches=caches), table, is_hot=True),
            backend.compile(partial(self.forward, caches=caches, logits=False), table),
            allocated.planes,
            backend.compile(partial(self.draft, caches=caches), table, is_hot=True)
            if self.prediction_head
            else None,
        )

    def sample(self) -> "Decoder":
        """With the first layer, and the last of each kind."""
        last = {tuple(each.kind for each in layer): index for index, layer in enumerate(self.layers)}
        return replace(self, layers=[self.layers[index] for index in sorted({0, *last.values()})])


def assemble(source: Source, layers: list[Layer], prediction_head: PredictionHead | None = None) -> Decoder:
    """Adds the embedding, the last norm and the head."""
    config = source.config
    num_products = sum(source.products) - (prediction_head.num_products if prediction_head else 0)
    embedding_name, head_name = _vocabulary_matrices(source)

    def load(name: str) -> Weights:
        return source.matrix(
            source.projection(name, config.vocab_size, config.hidden_size), is_vocabulary=True
        )

    embedding = load(embedding_name)
    head = embedding if head_name == embedding_name else load(head_name)
    if sites := source.sites:
        shape = config.vocab_size, config.hidden_size
        sites.embedding = sites.add(Segment(source.part("embed_tokens", *reversed(shape))))
        sites.head = sites.add(Segment(source.part("lm_head", *shape)))
    return Decoder(
        backend=source.backend,
        embedding=embedding,
        layers=layers,
        norm=source.norm("norm"),
        head=head,
        num_layer_products=num_products,
        num_head_products=config.vocab_size * config.hidden_size,
        sparsity=_sparsity(source),
        prediction_head=prediction_head,
        sites=sites,
    )


def _sparsity(source: Source) -> Sparsity:
    if not source.routed:
        return DENSE
    return Sparsity(sum(count for count, _ in source.routed) / sum(source.products), source.routed[0][1])


def _vocabulary_matrices(source: Source) -> tuple[str, str]:
    """The embedding's name and the head's. Tied ones may be under either; two that differ are untied."""
    if not source.config.tie_word_embeddings:
        return "embed_tokens", "lm_head"
    if not source.has_matrix("lm_head"):
        return "embed_tokens", "embed_tokens"
    if not source.has_matrix("embed_tokens"):
        return "lm_head", "lm_head"
    if source.is_quantized("embed_tokens") or source.is_quantized("lm_head"):
        return "embed_tokens", "lm_head"
    shape = source.config.vocab_size, source.config.hidden_size
    embedding, head = source.read("embed_tokens.weight", *shape), source.read("lm_head.weight", *shape)
    return "embed_tokens", "embed_tokens" if head.is_meta or embedding.equal(head) else "lm_head"
