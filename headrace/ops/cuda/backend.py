"""The `cuda` back end and its passes. The reference can read its weights and caches."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from headrace.ops.batch import Batch
from headrace.ops.cuda import delta_plan, graphs, packing
from headrace.ops.cuda.device import CudaDevice
from headrace.ops.cuda.graphs import Shape, Workspace
from headrace.ops.cuda.images import Images
from headrace.ops.cuda.ops import CudaOps
from headrace.ops.cuda.runs import allocate_runs, write_runs
from headrace.ops.interface import Forward, Ops
from headrace.ops.parts import DeltaNet, Stateful
from headrace.ops.quantized import Quantized, Weight
from headrace.ops.reference.backend import ReferenceBackend
from headrace.ops.reference.weights import Rotary
from headrace.ops.table import SlotTable


class CudaBackend(ReferenceBackend):
    name = "cuda"
    is_triton = True

    def __init__(
        self, device: str, dtype: str, repeatable: bool, max_rows: int, fp8_cache: bool = False
    ) -> None:
        super().__init__(device, dtype, fp8_cache)
        self.variant = "repeatable" if repeatable else "cublas"
        self.device = CudaDevice(device)
        self.repeatable, self.max_rows = repeatable, max_rows
        self.rounds_inputs = False  # for the 8-bit tensor cores, once some weights ask for it
        self._hot_workspace: Callable[[], Workspace | None] = lambda: None

    def with_max_rows(self, max_rows: int) -> "CudaBackend":
        """For the same weights."""
        return CudaBackend(str(self.device.torch), self.dtype, self.repeatable, max_rows, self.fp8_cache)

    def for_other_weights(self) -> "CudaBackend":
        return CudaBackend("cpu", self.dtype, self.repeatable, self.max_rows)

    def load_rotary(self, table: Tensor, axes: Tensor | None = None) -> Rotary:
        return super().load_rotary(table.contiguous(), axes)

    def block_bytes(self, part: Stateful) -> int:
        if isinstance(part, DeltaNet):
            return delta_plan.block_bytes(part, self.torch_dtype)
        return super().block_bytes(part)

    def slot_bytes(self, part: Stateful) -> int:
        return delta_plan.slot_bytes(part, self.torch_dtype) if isinstance(part, DeltaNet) else 0

    def allocate_cache(self, part: Stateful, num_blocks: int, table: SlotTable) -> Any:
        if isinstance(part, DeltaNet):
            return delta_plan.allocate(part, num_blocks, table, self.torch_dtype)
        return super().allocate_cache(part, num_blocks, table)

    def planes(self, part: Stateful, cache: Any, num_blocks: int) -> list[Tensor]:
        if isinstance(part, DeltaNet):
            return delta_plan.planes(part, cache)
        return super().planes(part, cache, num_blocks)

    def compile(self, forward: Callable[[Ops], Any], table: SlotTable, is_hot: bool = False) -> Forward:
        workspace = (is_hot and self._hot_workspace()) or Workspace()
        if is_hot:
            self._hot_workspace = weakref.ref(workspace)  # its memory is freed with the last of its passes
        return CudaForward(self, forward, table, workspace, is_hot and self.device.torch.type == "cuda")

    def _allocate(self, like: Weight, *count: int) -> Weight:
        if not isinstance(like, Quantized):
            return super()._allocate(like, *count)
        packed = packing.allocate(like, self.device.torch, *count)
        self.rounds_inputs |= packed.rounds_inputs
        return packed

    def _write(self, target: Any, weight: Weight) -> None:
        if isinstance(weight, Quantized):
            packing.write(target, weight)
        else:
            super()._write(target, weight)


class CudaForward:
    """A pass. With graphs or without, it runs the same padded shapes, and so the same compiled kernels."""

    def __init__(
        self,
        backend: CudaBackend,
        forward: Callable[[Ops], Any],
        table: SlotTable,
        workspace: Workspace,
        has_graphs: bool,
    ) -> None:
        self.backend, self.table, self._workspace, self._forward = backend, table, workspace, forward
        self.runs = allocate_runs(table)  # empty while the graphs are made, which thus store nothing
        self.images = Images(backend.device, backend.max_rows)
        self.shapes = graphs.list_shapes(backend.max_rows, len(table.states))
        self._result = torch.empty(0)
        self._graphs = workspace.capture(self.run, self.shapes) if has_graphs else {}

    def __call__(self, batch: Batch) -> Tensor:
        num_outputs = batch.num_outputs
        shape = graphs.choose_shape(self.shapes, batch.num_rows, num_outputs)
        write_runs(self.runs, self.table, batch)
        self.images.write(batch)
        if self._graphs:
            self._graphs[shape].replay()
        else:
            self.run(shape)
        return self._result[:num_outputs]

    def run(self, shape: Shape) -> None:
        """On the batch that was last written."""
        self._forward(CudaOps(self, shape))

    def allocate_result(self, size: int) -> Tensor:
        """All shapes write to one buffer. The first call comes before any capture."""
        results, backend = self._workspace.results, self.backend
        if size not in results:
            shape = backend.max_rows, size
            results[size] = torch.empty(shape, dtype=backend.torch_dtype, device=backend.device.torch)
        self._result = results[size]
        return self._result
