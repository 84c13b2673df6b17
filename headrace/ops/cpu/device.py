"""The native thread pool as a device: calls are queued, and run without the GIL while the host goes on."""

import atexit
import ctypes
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.ops.batch import Batch, Ints, Masks, result_width
from headrace.ops.cpu import native
from headrace.ops.cpu.arena import Arena
from headrace.ops.table import SlotTable


class CpuDevice:
    is_queued = True

    def __init__(self, library: ctypes.CDLL, dtype: str, num_threads: int, uses_amx: bool) -> None:
        self.arena = Arena()
        self.context = library.headrace_open(native.DTYPES.index(dtype), num_threads, uses_amx)
        self._library = library
        self._queued: deque[tuple[int, Any]] = deque()  # each call's number, and what it points to
        # At exit the engine's thread may still be inside a call, so the workers are only stopped.
        atexit.register(stop := partial(library.headrace_stop, self.context))
        weakref.finalize(self, _close, library, self.context, stop, self.arena, self._queued).atexit = False

    def zeros(self, *shape: int) -> Tensor:
        return self.arena.floats(*shape).view(torch.int32)

    def write(self, target: Tensor, values: Ints) -> None:
        assert values.dtype == np.int32 and values.flags.c_contiguous and len(values) <= len(target)
        arguments = target.data_ptr(), values.ctypes.data, 1, len(values), 0
        self._submit(self._library.headrace_copy, arguments, values)

    def scatter(self, target: Tensor, indices: Ints, values: Ints) -> None:
        assert indices.dtype == values.dtype == np.int32
        arguments = target.data_ptr(), indices.ctypes.data, values.ctypes.data, len(values)
        self._submit(self._library.headrace_scatter, arguments, (indices, values))

    def forward(self, program: native.Program, table: native.Table, batch: Batch) -> None:
        self._submit(self._library.headrace_forward, (program, table, _describe_batch(batch)), batch)

    def sample(
        self,
        logits: Tensor,
        table: SlotTable,
        batch: Batch,
        masks: Masks | None = None,
        num_top: int | None = None,
        drafting: bool = False,
    ) -> Tensor:
        assert logits.dtype == torch.float32
        count, vocab_size = logits.shape
        results = np.zeros((count, result_width(num_top)), np.int32)
        call = native.Sampling(
            logits=logits.data_ptr(),
            results=results.ctypes.data,
            logits_stride=logits.stride(0),
            vocab_size=vocab_size,
            num_top=-1 if num_top is None else num_top,
            drafting=drafting,
        )
        if masks:
            call.mask_of_row, call.masks = masks.of_row.ctypes.data, masks.bits.ctypes.data
            call.masks_stride = masks.bits.strides[0]
        arguments = call, describe_table(table), _describe_batch(batch)
        self._submit(self._library.headrace_sample, arguments, (logits, results, batch, masks))
        return torch.from_numpy(results)

    def read_back(self, *tensors: Tensor) -> Callable[[], list[NDArray[Any]]]:
        copies = [
            np.empty(each.shape, np.int32 if each.dtype == torch.int32 else np.float32) for each in tensors
        ]
        for tensor, copy in zip(tensors, copies, strict=True):
            arguments = copy.ctypes.data, tensor.data_ptr(), *copy.shape, tensor.stride(0)
            self._submit(self._library.headrace_copy, arguments, (tensor, copy))
        last = self._last_call()

        def wait() -> list[NDArray[Any]]:
            self._finish(last)
            return copies

        return wait

    def synchronize(self) -> None:
        self._finish(self._last_call())

    def copy_blocks(
        self, planes: list[Tensor], blocks: list[int], host: Tensor, rows: list[int], to_host: bool
    ) -> None:
        """In numpy, which copies whole lines, and in the caller's thread alone."""
        at_blocks, at_rows = np.array(blocks), np.array(rows)
        for plane, columns in zip(planes, host.split([each.shape[1] for each in planes], 1), strict=True):
            if to_host:
                columns.numpy()[at_rows] = plane.numpy()[at_blocks]
            else:
                plane.numpy()[at_blocks] = columns.numpy()[at_rows]

    def pin(self, host: Tensor) -> None:
        """Its pages are taken as they are used."""

    def _submit(self, function: Callable[..., int], arguments: tuple[Any, ...], held: Any) -> None:
        self._queued.append((function(self.context, *arguments), (arguments, held)))

    def _last_call(self) -> int:
        return self._queued[-1][0] if self._queued else 0

    def _finish(self, number: int) -> None:
        self._library.headrace_finish(self.context, number)
        while self._queued and self._queued[0][0] <= number:
            self._queued.popleft()


def describe_table(table: SlotTable) -> native.Table:
    tensors = table.states, table.tokens, table.drafts, table.blocks, table.counts, table.biases
    strides = table.tokens.stride(0), *table.blocks.stride()[:2], table.counts.stride(0)
    adapters = table.adapters
    return native.Table(*map(Tensor.data_ptr, (*tensors, adapters)), *strides, adapters.stride(0))


def _describe_batch(batch: Batch) -> native.Batch:
    described = native.Batch(runs=batch.runs.ctypes.data, num_runs=len(batch.runs))
    if batch.embeddings is not None and batch.embedded_rows is not None:
        assert batch.embeddings.dtype == torch.float32 and batch.embeddings.is_contiguous()
        described.embedded_rows, described.embeddings = (
            batch.embedded_rows.ctypes.data,
            batch.embeddings.data_ptr(),
        )
        described.num_embedded, described.embedding_size = batch.embeddings.shape
    if batch.mrope_positions is not None and batch.mrope_rows is not None:
        rows, positions = batch.mrope_rows, batch.mrope_positions
        assert positions.dtype == rows.dtype == np.int32 and positions.flags.c_contiguous
        described.placed_rows, described.places = rows.ctypes.data, positions.ctypes.data
        described.num_placed = len(rows)
    return described


def _close(library: ctypes.CDLL, context: int, stop: Callable[[], None], *memory: object) -> None:
    """`memory` is what the workers may read until they have ended."""
    atexit.unregister(stop)
    library.headrace_close(context)
