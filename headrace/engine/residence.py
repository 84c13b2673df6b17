"""Where a back end keeps the versions of a model's weights, and how it changes between them."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from headrace.models.decoder import Caches, Decoder
from headrace.models.loading import Model
from headrace.ops.cpu.backend import CpuBackend
from headrace.ops.interface import Passes
from headrace.ops.memory import release_free_memory
from headrace.ops.table import SlotTable
from headrace.protocol.errors import StartupError


class Residence(Protocol):
    """A version is of a type of its own."""

    first: Any  # the version that the model was loaded with

    def read(self, folder: Path) -> Any:
        """In any thread. Raises StartupError."""

    def activate(self, version: Any) -> Passes | None:
        """The passes, unless they stay the same."""

    def drop(self, version: Any) -> None: ...

    def sleep(self) -> None: ...

    def wake(self) -> Passes: ...


class _Recorded(NamedTuple):
    backend: CpuBackend
    passes: Passes


class SideBySide:
    """On the cpu back end, each version has its own memory and its own recorded passes. A change is free."""

    def __init__(
        self, model: Model, draft_model: Model | None, caches: Caches, table: SlotTable, passes: Passes
    ) -> None:
        self._read, self._caches, self._table = model.read_other_weights, caches, table
        backends = [each.network.backend for each in (model, draft_model) if each]
        self._backends = [each for each in backends if isinstance(each, CpuBackend)]
        self.first = _Recorded(self._backends[0], passes)

    def read(self, folder: Path) -> _Recorded:
        decoder = self._read(folder)
        assert isinstance(decoder, Decoder) and isinstance(decoder.backend, CpuBackend)
        return _Recorded(decoder.backend, decoder.compile_over(self._caches, self._table))

    def activate(self, version: _Recorded) -> Passes:
        return version.passes

    def drop(self, version: _Recorded) -> None:
        version.backend.device.synchronize()
        version.backend.weights.release()

    def sleep(self) -> None:
        for backend in self._backends:
            backend.device.synchronize()
            backend.device.arena.release()
        release_free_memory()

    def wake(self) -> Passes:
        """Pages come back as they are touched. Every version's passes have the same cache."""
        return self.first.passes


@dataclass(slots=True, eq=False)
class _Copies:
    tensors: list[Tensor] | None  # on the host. None while the device has the only copy


class InPlace:
    """In torch, a version is copied over the one before, since a GPU has no room for two beside the cache.

    The tensors keep their addresses, so the graphs stay valid. `compile_passes` makes a new cache.
    """

    def __init__(
        self, model: Model, draft_model: Model | None, table: SlotTable, compile_passes: Callable[[], Passes]
    ) -> None:
        self._read, self._device, self._compile_passes = (
            model.read_other_weights,
            table.device,
            compile_passes,
        )
        self._tensors, self._outline = _tensors(model.network), _outline(model.network)
        _own_memory(self._tensors)
        self._of_draft_model = _tensors(draft_model.network) if draft_model else []
        self._draft_copies: list[Tensor] = []
        freed = (
            *self._tensors,
            *self._of_draft_model,
            table.tokens,
            table.counts,
            table.biases,
            table.adapters,
        )
        self._freed_in_sleep = [(each, torch.empty_like(each, device="meta")) for each in freed]
        self.first = _Copies(None)
        self._on_device: _Copies | None = self.first

    def read(self, folder: Path) -> _Copies:
        network = self._read(folder)
        if _outline(network) != self._outline:
            raise StartupError(
                "Its tensors are laid out otherwise than the served ones: they differ in their quantization, "
                "in a constant, or in whether the embedding is tied."
            )
        _own_memory(tensors := _tensors(network))
        return _Copies(tensors)

    def activate(self, version: _Copies) -> None:
        if version is not self._on_device:
            self._copy_out()
            assert version.tensors
            _copy(version.tensors, self._tensors)
            self._on_device = version

    def drop(self, version: _Copies) -> None:
        version.tensors = None
        if version is self._on_device:
            self._on_device = None

    def sleep(self) -> None:
        self._device.synchronize()
        self._copy_out()
        self._on_device, self._draft_copies = None, self._draft_copies or _to_host(self._of_draft_model)
        for tensor, _ in self._freed_in_sleep:
            tensor.data = tensor.new_empty(0)
        gc.collect()
        torch.cuda.empty_cache()
        release_free_memory()

    def wake(self) -> Passes:
        for tensor, like in self._freed_in_sleep:
            tensor.data = torch.zeros_like(like, device=tensor.device)
        _copy(self._draft_copies, self._of_draft_model)
        return self._compile_passes()

    def _copy_out(self) -> None:
        if self._on_device and self._on_device.tensors is None:
            self._on_device.tensors = _to_host(self._tensors)


def _own_memory(tensors: list[Tensor]) -> None:
    """On the host they can be the pages of their files, which a trainer may write again."""
    sharing = defaultdict(list)
    for each in tensors:
        if each.is_cpu:
            sharing[each.untyped_storage().data_ptr(), each.untyped_storage().nbytes()].append(each)
    for views in sharing.values():
        own = views[0].untyped_storage().clone()
        for each in views:
            each.data = each.new_empty(0).set_(own, each.storage_offset(), each.shape, each.stride())


def _to_host(tensors: list[Tensor]) -> list[Tensor]:
    return [each.detach().to("cpu", copy=True) for each in tensors]


def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.data.copy_(source)


def _tensors(network: object) -> list[Tensor]:
    return list({id(each): each for each in _leaves(network) if isinstance(each, Tensor)}.values())


def _outline(network: object) -> list[object]:
    """All that copying the tensors leaves as it is."""
    constants = [each for each in _leaves(network) if isinstance(each, float)]
    return [*((each.shape, each.dtype) for each in _tensors(network)), *constants]


def _leaves(node: Any) -> Iterator[object]:
    if isinstance(node, Decoder):
        children = [
            getattr(node, each.name) for each in fields(node) if each.name not in ("backend", "sites")
        ]
    elif is_dataclass(node):
        children = [getattr(node, each.name) for each in fields(node)]
    elif isinstance(node, list | tuple):
        children = list(node)
    elif module := getattr(node, "module", None):  # the fallback's
        children = [*module.parameters(), *module.buffers()]
    else:
        yield node
        return
    for child in children:
        yield from _leaves(child)
