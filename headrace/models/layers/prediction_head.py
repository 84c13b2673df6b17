"""A multi-token prediction head: one more layer, which guesses the token after the next.

At each position it takes that position's token and the hidden state of the one before. The model's own pass
saves its hidden states and fills the head's cache, so the head shares the prefix cache and never has a prompt
to catch up on. While it drafts, its own hidden states stand in for the model's.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from headrace.models.layers.base import AttentionSublayer, Layer, Pass, Sublayer
from headrace.models.source import Projection, Source
from headrace.ops.interface import Rows
from headrace.ops.parts import SavedRows, Weights
from headrace.protocol.errors import StartupError


@dataclass(frozen=True, slots=True)
class PredictionHead:
    saved: SavedRows
    embedding_norm: Weights
    from_embedding: Weights
    hidden_norm: Weights
    from_hidden: Weights
    attention: AttentionSublayer
    mlp: Sublayer
    norm: Weights
    num_products: int  # for a token

    def follow(self, run: Pass, embedded: Rows, hidden: Rows) -> None:
        run.ops.save(hidden, run.caches[self.saved])
        self.attention.store(run, self._join(run, embedded))

    def draft(self, run: Pass, embedded: Rows) -> Rows:
        """Its result, before `norm`."""
        x = self.mlp(run, self.attention(run, self._join(run, embedded)))
        run.ops.save(run.ops.normalize(x, self.norm), run.caches[self.saved])
        return x

    def _join(self, run: Pass, embedded: Rows) -> Rows:
        ops = run.ops
        hidden = ops.linear(ops.previous(run.caches[self.saved]), self.hidden_norm, self.from_hidden)
        return ops.add(hidden, ops.linear(embedded, self.embedding_norm, self.from_embedding))


class HeadNames(NamedTuple):
    """The defaults are DeepSeek's."""

    embedding_norm: str = "enorm"
    hidden_norm: str = "hnorm"
    join: str = "eh_proj"
    norm: str = "shared_head.norm"


def load_prediction_head(
    source: Source, names: HeadNames, load_layer: Callable[[], Layer]
) -> PredictionHead | None:
    """None unless it is wanted."""
    if not source.wants_prediction_head:
        return None
    if not source.has_matrix(names.join):
        raise StartupError(
            f"--mtp needs a prediction head, and the weights have no {source.prefix}{names.join}.weight."
        )
    hidden, num_earlier = source.config.hidden_size, len(source.products)
    attention: Any
    attention, mlp = load_layer()
    halves = (
        source.weight(names.join, hidden, 2 * hidden, columns=slice(at, at + hidden)) for at in (0, hidden)
    )
    from_embedding, from_hidden = (source.matrix(Projection(half)) for half in halves)
    return PredictionHead(
        saved=SavedRows(hidden),
        embedding_norm=source.norm(names.embedding_norm),
        from_embedding=from_embedding,
        hidden_norm=source.norm(names.hidden_norm),
        from_hidden=from_hidden,
        attention=replace(attention, heads=replace(attention.heads, hides_first=True)),
        mlp=mlp,
        norm=source.norm(names.norm),
        num_products=sum(source.products[num_earlier:]),
    )
