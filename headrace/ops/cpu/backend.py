"""Packs weights for the C++ kernels and runs recorded passes on them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.ops.batch import Batch
from headrace.ops.cpu import native
from headrace.ops.cpu.device import CpuDevice, describe_table
from headrace.ops.cpu.native import padded
from headrace.ops.cpu.program import Buffers, Recording, Rows
from headrace.ops.cpu.recorder import Blocks, Packed, Recorder, describe_heads
from headrace.ops.interface import Forward, Ops
from headrace.ops.memory import default_host_cache_bytes
from headrace.ops.parts import Heads, SavedRows, Stateful
from headrace.ops.table import SlotTable
from headrace.protocol.blocks import BLOCK_SIZE

_PACK_ROWS = 1024  # widened to float32 at a time, so that loading needs little spare memory
_HUGE_PAGE_BYTES = 2 << 20
_STAGGER_BYTES = 317 << 12  # the golden section of a huge page, which spreads any number of layers evenly


class CpuBackend:
    name = "cpu"
    is_triton = False

    def __init__(self, variant: str, dtype: str, num_threads: int, max_rows: int) -> None:
        self._library = native.open_library(native.runnable_variants()[variant])
        self.variant = variant
        self.dtype = native.FORMATS[self._library.headrace_fastest_format()] if dtype == "auto" else dtype
        self.device = CpuDevice(self._library, self.dtype, num_threads)
        self._context, self._arena = self.device.context, self.device.arena
        self._buffers = Buffers(self._arena, max_rows)
        self._num_caches = 0

    def default_cache_bytes(self) -> int:
        return default_host_cache_bytes()

    def load_vector(self, values: Tensor) -> Tensor:
        vector = self._arena.floats(padded(values.numel()))
        vector[: values.numel()] = values.flatten()
        return vector

    def load_norm(self, weight: Tensor, epsilon: float) -> native.Norm:
        return native.Norm(self.load_vector(weight).data_ptr(), epsilon)

    def load_rotary(self, table: Tensor, axes: Tensor | None = None) -> native.Rotary:
        size = table.shape[1]
        stored_axes = self.device.zeros(size // 2)
        if axes is not None:
            stored_axes.copy_(axes)
        return native.Rotary(self.load_vector(table).data_ptr(), stored_axes.data_ptr(), size)

    def load_matrix(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Packed:
        size = len(weight) // 2 if gated else len(weight)
        if gated:
            weight = self._interleave(weight)
            bias = None if bias is None else self._interleave(bias[:, None])[:, 0]
        outputs, inputs = padded(weight.shape[0]), padded(weight.shape[1])
        compact = self.dtype == "int16" and weight.dtype == torch.bfloat16
        bits = 8 if self.dtype == "int8" else 12 if compact else 16
        matrix = native.Matrix(
            data=self._arena.allocate(outputs * inputs * bits // 8),
            scales=self._arena.allocate(4 * outputs),
            bias=None if bias is None else self.load_vector(bias).data_ptr(),
            outputs=outputs,
            inputs=inputs,
            compact=compact,
        )
        for first in range(0, len(weight), _PACK_ROWS):
            rows = pad(weight[first : first + _PACK_ROWS].float(), (0, inputs - weight.shape[1])).contiguous()
            self._library.headrace_pack(self._context, matrix, rows.data_ptr(), first, len(rows))
        return Packed(matrix, size, weight.shape[1])

    def _interleave(self, weight: Tensor) -> Tensor:
        """Alternates a vector of gate rows with a vector of up rows, so one tile has both."""
        halves = weight.unflatten(0, (2, -1))
        halves = pad(halves, (0, 0, 0, padded(halves.shape[1]) - halves.shape[1]))
        vectors: Tensor = halves.unflatten(1, (-1, self._library.headrace_lanes()))
        return vectors.transpose(0, 1).flatten(0, 2)

    def block_bytes(self, part: Stateful) -> int:
        if isinstance(part, SavedRows):
            return 4 * BLOCK_SIZE * part.size
        assert isinstance(part, Heads)
        return int(self._library.headrace_block_bytes(self._context, describe_heads(part)))

    def slot_bytes(self, part: Stateful) -> int:
        return 0

    def allocate_cache(self, part: Stateful, num_blocks: int, table: SlotTable) -> Blocks:
        # Were the layers aligned alike, one step would wait for a fresh huge page in each of them.
        self._num_caches += 1
        phase = self._num_caches * _STAGGER_BYTES % _HUGE_PAGE_BYTES
        start = self._arena.allocate(num_blocks * self.block_bytes(part) + _HUGE_PAGE_BYTES)
        start += (phase - start) % _HUGE_PAGE_BYTES
        return Blocks(native.Cache(start, table.groups.index(part.retention)), part)

    def compile(self, forward: Callable[[Ops], Rows], table: SlotTable, is_hot: bool = False) -> Forward:
        recording = Recording()
        program, output = recording.link(forward(Recorder(recording)), self._buffers)
        described = describe_table(table)

        def run(batch: Batch) -> Tensor:
            assert batch.num_rows <= len(output)
            self.device.forward(program, described, batch)
            return output[: batch.num_outputs]

        return run
