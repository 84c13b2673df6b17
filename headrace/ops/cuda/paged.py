"""The Triton attention, in the shape in which the transformers fallback uses `PagedAttention`."""

from torch import Tensor

from headrace.ops.batch import Batch
from headrace.ops.cuda.attention import Attention
from headrace.ops.cuda.layout import lay_out
from headrace.ops.cuda.rows import scatter
from headrace.ops.cuda.runs import allocate_runs, write_runs
from headrace.ops.paged import Cache
from headrace.ops.table import SlotTable


class TritonAttention:
    def __init__(self, batch: Batch, table: SlotTable, repeatable: bool = False) -> None:
        runs = allocate_runs(table)
        write_runs(runs, table, batch)
        layout = lay_out(runs, table, batch.num_rows)
        self.token_ids, self.positions, self._places = layout.token_ids, layout.positions, layout.places
        self._attention = Attention(layout.runs, table, batch.longest, repeatable)

    def store(self, cache: Cache, keys: Tensor, values: Tensor) -> None:
        scatter(cache.keys, self._places[cache.group], keys.contiguous().flatten(1))
        scatter(cache.values, self._places[cache.group], values.contiguous().flatten(1))

    def attend(
        self,
        queries: Tensor,
        cache: Cache,
        scale: float,
        window: int,
        cap: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        sinks = None if sinks is None else sinks.float()
        out = self._attention.attend(queries.to(cache.keys.dtype), cache, scale, window, cap, sinks)
        return out.to(queries.dtype)
