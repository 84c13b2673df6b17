"""A batch's runs on the device. They are all that the host sends for a pass; kernels derive the rest."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.batch import RUN, Batch
from headrace.ops.table import STATE, SlotTable

SLOT = tl.constexpr(RUN.fields["slot"][1] // 4)  # type: ignore[index]
OFFSET = tl.constexpr(RUN.fields["offset"][1] // 4)  # type: ignore[index]
COUNT = tl.constexpr(RUN.fields["count"][1] // 4)  # type: ignore[index]
NUM_OUTPUTS = tl.constexpr(RUN.fields["num_outputs"][1] // 4)  # type: ignore[index]
FIRST_UNWRITTEN = tl.constexpr(RUN.fields["first_unwritten"][1] // 4)  # type: ignore[index]
RUN_WIDTH = tl.constexpr(RUN.itemsize // 4)
STATE_WIDTH = tl.constexpr(STATE.itemsize // 4)


def allocate_runs(table: SlotTable) -> Tensor:
    """Room for a run in every slot. A run of zeros has no rows."""
    return table.device.zeros(max(triton.next_power_of_2(len(table.states)), 16), RUN_WIDTH.value)


def write_runs(runs: Tensor, table: SlotTable, batch: Batch) -> None:
    """Each write is staged in pinned memory of its own, so the host may be a step ahead."""
    padded = np.zeros(len(runs), RUN)
    padded[: len(batch.runs)] = batch.runs
    table.device.write(runs.view(-1), padded.view(np.int32))


def span(runs: Tensor) -> int:
    """How many items one program compares with every run."""
    return max(4096 // len(runs), 2)


@triton.jit
def find_run(sizes: tl.tensor, item: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Runs own `sizes` items each, in order. Gives each item's run, its index there, and if it exists."""
    is_before = tl.cumsum(sizes, 0)[None, :] <= item[:, None]
    run = tl.sum(is_before.to(tl.int32), 1)
    index = item - tl.sum(tl.where(is_before, sizes[None, :], 0), 1)
    exists = run < sizes.shape[0]
    return tl.where(exists, run, 0), index, exists


@triton.jit
def sum_before(sizes: tl.tensor, run: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, sizes.shape[0])[None, :] < run[:, None], sizes[None, :], 0), 1)
