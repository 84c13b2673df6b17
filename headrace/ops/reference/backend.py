"""Holds weights and caches as plain tensors, on any device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from headrace.ops.interface import Forward, Ops
from headrace.ops.paged import Cache, as_plane, default_cache_bytes
from headrace.ops.parts import DeltaNet, Expert, SavedRows, Stateful
from headrace.ops.quantized import Quantized, Weight
from headrace.ops.reference.delta_net import allocate_states, state_bytes
from headrace.ops.reference.ops import ReferenceOps, RowCache
from headrace.ops.reference.weights import Experts, Matrix, Norm, Rotary
from headrace.ops.table import SlotTable
from headrace.ops.torch_device import TorchDevice
from headrace.protocol.blocks import BLOCK_SIZE


class ReferenceBackend:
    name = "reference"
    is_triton = False

    def __init__(self, device: str, dtype: str, fp8_cache: bool = False) -> None:
        self.variant = device
        self.dtype = dtype
        self.fp8_cache = fp8_cache
        self.device = TorchDevice(device)
        self.total: Callable[[Tensor], Tensor] = lambda x: x  # over the ranks, where there are several
        self.torch_dtype: torch.dtype = getattr(torch, dtype)
        self.adapter_dtype = self.torch_dtype

    def for_other_weights(self) -> "ReferenceBackend":
        return ReferenceBackend("cpu", self.dtype)

    def default_cache_bytes(self) -> int:
        return default_cache_bytes(self.device.torch)

    def load_vector(self, values: Tensor) -> Tensor:
        return values.to(self.device.torch, torch.float32, copy=True).flatten()

    def load_norm(self, weight: Tensor, epsilon: float) -> Norm:
        return Norm(self._copy(weight), epsilon)

    def load_rotary(self, table: Tensor, axes: Tensor | None = None) -> Rotary:
        axes = torch.zeros(table.shape[1] // 2) if axes is None else axes
        return Rotary(table.to(self.device.torch), axes.to(self.device.torch, torch.int32))

    def load_matrix(self, weight: Weight, bias: Tensor | None = None, gated: bool = False) -> Matrix:
        self._write(own := self._allocate(weight), weight)
        return Matrix(own, None if bias is None else self._copy(bias))

    def load_per_head(self, weights: Tensor) -> Tensor:
        return self._copy(weights)

    def load_experts(self, count: int, read: Callable[[int], Expert], has_sites: bool = False) -> Experts:
        stacks: list[Any] = []
        for number in range(count):
            expert = read(number)
            stacks = stacks or [None if each is None else self._allocate(each, count) for each in expert]
            for stack, weight in zip(stacks, expert, strict=True):
                if weight is not None:
                    self._write(stack[number], weight)
        return Experts(*stacks)

    def block_bytes(self, part: Stateful) -> int:
        if isinstance(part, DeltaNet):
            return state_bytes(part)
        if isinstance(part, SavedRows):
            return BLOCK_SIZE * part.size * self.torch_dtype.itemsize
        numbers = part.size if part.latent_size else 2 * part.size
        head_bytes = numbers + 2 * 4 if self.fp8_cache else numbers * self.torch_dtype.itemsize
        return BLOCK_SIZE * part.num_kv_heads * head_bytes

    def slot_bytes(self, part: Stateful) -> int:
        return state_bytes(part) if isinstance(part, DeltaNet) else 0

    def allocate_cache(self, part: Stateful, num_blocks: int, table: SlotTable) -> Any:
        group, num_places = table.groups.index(part.retention), num_blocks * BLOCK_SIZE
        if isinstance(part, DeltaNet):
            return allocate_states(part, num_blocks, group, self.device.torch)
        if isinstance(part, SavedRows):
            return RowCache(self._empty(num_places, part.size), group)
        dtype = torch.int8 if self.fp8_cache else self.torch_dtype
        keys = torch.empty(num_places, part.num_kv_heads, part.size, dtype=dtype, device=self.device.torch)
        values = keys[..., -part.latent_size :] if part.latent_size else torch.empty_like(keys)
        if not self.fp8_cache:
            return Cache(keys, values, group)
        scales = keys.new_empty(num_blocks, part.num_kv_heads, 2, BLOCK_SIZE, dtype=torch.float32)
        return Cache(keys, values, group, scales)

    def planes(self, part: Stateful, cache: Any, num_blocks: int) -> list[Tensor]:
        if isinstance(part, DeltaNet):
            return [as_plane(cache.snapshots, 1)]
        if isinstance(part, SavedRows):
            return [as_plane(cache.rows, BLOCK_SIZE)]
        return list(cache.planes())

    def compile(self, forward: Callable[[Ops], Tensor], table: SlotTable, is_hot: bool = False) -> Forward:
        return lambda batch: forward(ReferenceOps(batch, table, self.total, self.torch_dtype)).float()

    def _allocate(self, like: Weight, *count: int) -> Weight:
        """For one such matrix, or for `count` of them."""
        if isinstance(like, Quantized):
            return like.map(lambda each: each.new_empty(*count, *each.shape, device=self.device.torch))
        return self._empty(*count, *like.shape)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device.torch, dtype=self.torch_dtype)

    def _copy(self, tensor: Tensor) -> Tensor:
        return self._empty(*tensor.shape).copy_(tensor)

    def _write(self, target: Any, weight: Weight) -> None:
        if isinstance(weight, Tensor):
            target.copy_(weight)
            return
        for name, tensor in weight.tensors().items():
            getattr(target, name).copy_(tensor)
