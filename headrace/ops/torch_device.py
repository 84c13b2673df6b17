"""A device in plain torch, which does each thing at once. The fast devices are tested against it."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.ops import sampling
from headrace.ops.batch import NO_TOKEN, Batch, Ints, Masks, result_width
from headrace.ops.table import PER_OUTPUT, STATE, SlotTable


class TorchDevice:
    def __init__(self, name: str) -> None:
        self.torch = torch.device(name)
        self.is_queued = self.torch.type == "cuda"
        self._copy_stream = torch.cuda.Stream(self.torch) if self.torch.type == "cuda" else None

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self.torch)

    def upload(self, values: NDArray[Any]) -> Tensor:
        """Without waiting for the device."""
        return self.staged(values).to(self.torch, non_blocking=True)

    def staged(self, values: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(values)
        return tensor.pin_memory() if self.torch.type == "cuda" else tensor

    def write(self, target: Tensor, values: Ints) -> None:
        target[: len(values)].copy_(self.staged(values), non_blocking=True)

    def scatter(self, target: Tensor, indices: Ints, values: Ints) -> None:
        both = self.upload(np.stack([indices, values]))
        target.view(-1)[both[0]] = both[1]

    def read_back(self, *tensors: Tensor) -> Callable[[], list[NDArray[Any]]]:
        copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        copied = torch.cuda.Event(blocking=True) if self.torch.type == "cuda" else None
        if copied:
            copied.record()

        def wait() -> list[NDArray[Any]]:
            if copied:
                copied.synchronize()
            return [each.numpy() for each in copies]

        return wait

    def synchronize(self) -> None:
        if self.torch.type == "cuda":
            torch.cuda.synchronize()

    def copy_blocks(
        self, planes: list[Tensor], blocks: list[int], host: Tensor, rows: list[int], to_host: bool
    ) -> None:
        """The device joins a block's planes, so that it crosses the bus in one piece."""
        words = [each.view(torch.int32) for each in planes]
        host_rows = [host[row].view(torch.int32) for row in rows]
        with torch.cuda.stream(self._copy_stream):
            index = torch.tensor(blocks, device=self.torch)
            if to_host:
                joined = torch.cat([each.index_select(0, index) for each in words], dim=1)
                torch._foreach_copy_(host_rows, joined.unbind(), non_blocking=True)
            else:
                joined = words[0].new_empty(len(rows), len(host_rows[0]))
                torch._foreach_copy_(joined.unbind(), host_rows, non_blocking=True)
                for plane, part in zip(
                    words, joined.split([each.shape[1] for each in words], 1), strict=True
                ):
                    plane.index_copy_(0, index, part)
        if self._copy_stream:
            self._copy_stream.synchronize()

    def pin(self, host: Tensor) -> None:
        """In place. torch's own pinned memory is rounded up to a power of two, and ranks cannot share it."""
        if self._copy_stream:
            runtime = torch.cuda.cudart()
            torch.cuda.check_error(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0))
            weakref.finalize(host, runtime.cudaHostUnregister, host.data_ptr()).atexit = False

    def sample(
        self,
        logits: Tensor,
        table: SlotTable,
        batch: Batch,
        masks: Masks | None = None,
        num_top: int | None = None,
        drafting: bool = False,
    ) -> Tensor:
        """A row at a time, so that the batch changes no bit of torch's sums."""
        results, first_row = self.zeros(len(logits), result_width(num_top)), 0
        results[:, 0] = NO_TOKEN
        for slot, offset, count, num_outputs, _ in batch.runs.tolist():
            # Row i gives the token that lies `ahead` of the slot's length.
            for row, ahead in enumerate(
                range(offset + count - num_outputs + 1, offset + count + 1), first_row
            ):
                bits = masks.bits[masks.of_row[row]] if masks and masks.of_row[row] >= 0 else None
                _sample_row(logits[row].float(), table, slot, ahead, bits, num_top, results[row])
            first_row += num_outputs
            if num_outputs and offset + count >= 0:
                if drafting:
                    table.drafts[slot, offset + count] = results[first_row - 1, 0].clamp(min=0)
                else:
                    _accept(table, slot, results[first_row - 1 - (offset + count) : first_row, 0])
        return results


def _state(table: SlotTable, slot: int) -> np.void:
    state: np.void = table.states[slot].to("cpu", copy=True).numpy().view(STATE)[0]
    return state


def _sample_row(
    raw: Tensor,
    table: SlotTable,
    slot: int,
    ahead: int,
    bits: NDArray[np.uint8] | None,
    num_top: int | None,
    result: Tensor,
) -> None:
    state, size = _state(table, slot), len(raw)
    position = int(state["length"]) + ahead
    if ahead < 0:
        token_id = int(table.tokens[slot, position])
    else:
        logits = raw + table.biases[slot, :size].view(torch.float32) if state["has_bias"] else raw
        if sampling.has_penalty(state):
            drafted = table.drafts[slot, :ahead].bincount(minlength=size)[:size]
            logits = sampling.penalize(logits, table.counts[slot, :size] + PER_OUTPUT * drafted, state)
        token_id = sampling.draw(logits if bits is None else sampling.mask(logits, bits), state, position)
    result[0] = token_id
    if num_top is not None and token_id >= 0 and (ahead < 0 or state["wants_logprobs"]):
        logprobs = sampling.log_softmax(raw)
        top = logprobs.topk(num_top)
        result[1] = logprobs[token_id].view(torch.int32)
        result[2:] = torch.cat([top.indices.int(), top.values.view(torch.int32)])
        if ahead < 0:
            result[0] = 1 + size - (raw <= raw[token_id]).sum()


def _accept(table: SlotTable, slot: int, token_ids: Tensor) -> None:
    """Appends the sampled tokens for as long as the drafts before them were right."""
    state, drafts = _state(table, slot), table.drafts[slot].tolist()
    for ahead, token_id in enumerate(token_ids.tolist()):
        table.tokens[slot, int(state["length"]) + ahead] = max(token_id, 0)
        table.states[slot, 0] += 1
        if sampling.has_penalty(state):
            table.counts[slot, max(token_id, 0)] += PER_OUTPUT
        if ahead + 1 < len(token_ids) and token_id != drafts[ahead]:
            token_ids[ahead + 1 :] = NO_TOKEN
            return
