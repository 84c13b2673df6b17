"""Packs weights for the C++ kernels and runs recorded passes on them."""

from collections.abc import Callable
from copy import copy

import torch
from torch import Tensor

from headrace.ops.batch import Batch
from headrace.ops.cpu import native
from headrace.ops.cpu.arena import Arena
from headrace.ops.cpu.device import CpuDevice, describe_table
from headrace.ops.cpu.native import padded
from headrace.ops.cpu.packing import Packed, PackedExperts, Packer
from headrace.ops.cpu.program import Buffers, Recording, Rows
from headrace.ops.cpu.recorder import Blocks, Recorder, describe_heads, describe_net
from headrace.ops.interface import Forward, Ops
from headrace.ops.memory import default_host_cache_bytes
from headrace.ops.parts import DeltaNet, Expert, SavedRows, Stateful
from headrace.ops.quantized import Weight
from headrace.ops.table import SlotTable
from headrace.protocol.blocks import BLOCK_SIZE

_HUGE_PAGE_BYTES = 2 << 20
_STAGGER_BYTES = 317 << 12  # the golden section of a huge page, which spreads any number of layers evenly


class CpuBackend:
    name = "cpu"
    is_triton = False
    adapter_dtype = torch.float16

    def __init__(
        self, variant: str, dtype: str, num_threads: int, max_rows: int, fp8_cache: bool = False
    ) -> None:
        self._library = native.open_library(native.runnable_variants()[variant])
        if variant == "amx" and not native.start_amx(self._library):
            variant = native.AMX_LIBRARY
        self.variant = variant
        self.dtype = native.DTYPES[self._library.headrace_fastest_format()] if dtype == "auto" else dtype
        self.device = CpuDevice(self._library, self.dtype, num_threads, uses_amx=variant == "amx")
        self._context, self._arena = self.device.context, self.device.arena
        self._buffers = Buffers(self._arena, max_rows)
        self.weights = Arena()  # and the results of the passes that read them
        self._packer = Packer(self._library, self.device, self.dtype, self.weights)
        self._num_threads, self._num_caches, self._fp8_cache = num_threads, 0, fp8_cache

    def for_other_weights(self) -> "CpuBackend":
        """It packs on threads of its own, and its passes run on this device."""
        other = copy(self)
        other.weights = Arena()
        packing = CpuDevice(self._library, self.dtype, self._num_threads, uses_amx=False)
        other._packer = Packer(self._library, packing, self.dtype, other.weights)
        return other

    def default_cache_bytes(self) -> int:
        return default_host_cache_bytes()

    def load_vector(self, values: Tensor) -> Tensor:
        vector = self.weights.floats(padded(values.numel()))
        vector[: values.numel()] = values.flatten()
        return vector

    def load_norm(self, weight: Tensor, epsilon: float) -> native.Norm:
        return native.Norm(self.load_vector(weight).data_ptr(), epsilon)

    def load_rotary(self, table: Tensor, axes: Tensor | None = None) -> native.Rotary:
        size = table.shape[1]
        stored_axes = self.weights.tensor(torch.int32, size // 2)
        if axes is not None:
            stored_axes.copy_(axes)
        return native.Rotary(self.load_vector(table).data_ptr(), stored_axes.data_ptr(), size)

    def load_matrix(self, weight: Weight, bias: Tensor | None = None, gated: bool = False) -> Packed:
        return self._packer.matrix(weight, bias, gated)

    def load_per_head(self, weights: Tensor) -> Packed:
        return self._packer.per_head(weights)

    def load_experts(
        self, count: int, read: Callable[[int], Expert], has_sites: bool = False
    ) -> PackedExperts:
        return self._packer.experts(count, read, gated=not has_sites)

    def block_bytes(self, part: Stateful) -> int:
        if isinstance(part, SavedRows):
            return 4 * BLOCK_SIZE * part.size
        if isinstance(part, DeltaNet):
            return int(self._library.headrace_snapshot_bytes(self._context, describe_net(part)))
        return int(self._library.headrace_block_bytes(self._context, describe_heads(part), self._fp8_cache))

    def slot_bytes(self, part: Stateful) -> int:
        if isinstance(part, DeltaNet):
            return int(self._library.headrace_slot_bytes(self._context, describe_net(part)))
        return 0

    def allocate_cache(self, part: Stateful, num_blocks: int, table: SlotTable) -> Blocks:
        # Were the layers aligned alike, one step would wait for a fresh huge page in each of them.
        self._num_caches += 1
        phase = self._num_caches * _STAGGER_BYTES % _HUGE_PAGE_BYTES
        start = self._arena.allocate(num_blocks * self.block_bytes(part) + _HUGE_PAGE_BYTES)
        start += (phase - start) % _HUGE_PAGE_BYTES
        slots = self._arena.allocate(len(table.states) * size) if (size := self.slot_bytes(part)) else None
        return Blocks(native.Cache(start, table.groups.index(part.retention), self._fp8_cache), part, slots)

    def planes(self, part: Stateful, cache: Blocks, num_blocks: int) -> list[Tensor]:
        size = self.block_bytes(part)
        return [self._arena.view(cache.cache.data, num_blocks * size).view(num_blocks, size)]

    def compile(self, forward: Callable[[Ops], Rows], table: SlotTable, is_hot: bool = False) -> Forward:
        recording = Recording()
        program, output = recording.link(forward(Recorder(recording)), self._buffers, self.weights)
        program.weights = self.weights  # a queued call keeps them, as it keeps the program
        described = describe_table(table)

        def run(batch: Batch) -> Tensor:
            assert batch.num_rows <= len(output)
            self.device.forward(program, described, batch)
            return output[: batch.num_outputs]

        return run
