"""A layer is a few sublayers, each of which takes the residual stream and returns it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from headrace.ops.interface import Cache, Ops, Rows
from headrace.ops.parts import Heads, Stateful


@dataclass(slots=True)
class Pass:
    """One forward pass."""

    ops: Ops
    caches: dict[Stateful, Cache]
    last_store: Stateful | None = None  # after it, only the output rows matter
    carried: tuple[Rows, ...] = field(default=())  # from before the first layer, for later ones
    has_all_rows: bool = True

    def after_store(self, part: Stateful, *rows: Rows) -> tuple[Rows, ...]:
        """`rows` are all that the sublayer still needs."""
        return self.keep_outputs(*rows) if part is self.last_store else rows

    def keep_outputs(self, *rows: Rows) -> tuple[Rows, ...]:
        if not self.has_all_rows:
            return rows
        kept = self.ops.keep_outputs(*rows, *self.carried)
        self.carried, self.has_all_rows = kept[len(rows) :], False
        return kept[: len(rows)]


class Sublayer:
    def __call__(self, run: Pass, x: Rows) -> Rows:
        raise NotImplementedError

    @property
    def cached(self) -> Stateful | None:
        """The part whose cache it writes."""
        return None

    @property
    def kind(self) -> Hashable:
        """Sublayers of a kind run the same kernels."""
        return type(self).__name__


class AttentionSublayer(Sublayer):
    heads: Heads

    def store(self, run: Pass, x: Rows) -> Rows:
        """Fills the cache, and returns the queries."""
        raise NotImplementedError


Layer = tuple[Sublayer, ...]


@dataclass(frozen=True)
class Scale(Sublayer):
    factor: float

    def __call__(self, run: Pass, x: Rows) -> Rows:
        return run.ops.scale(x, self.factor)
