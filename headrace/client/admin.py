"""Changes what a cluster serves. Every call needs the admin key, and returns once the change is made."""

import asyncio
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from headrace.client.http import HttpTransport
from headrace.client.loop import wait
from headrace.protocol.errors import InvalidRequestError

Json = dict[str, Any]
Source = str | os.PathLike[str]
# Torch tensors by their names in the model's checkpoint, as `state_dict()` gives them.
Tensors = Mapping[str, Any] | Iterable[tuple[str, Any]]

_SHARD_BYTES = 128 << 20


class AsyncAdmin:
    """A path is the cluster's own, or a Hub id. `model` is a name in /v1/models, by default the main one."""

    def __init__(self, transport: HttpTransport) -> None:
        self._transport = transport

    async def load_adapter(
        self, name: str, path: Source, *, model: str | None = None, replace: bool = False
    ) -> None:
        """Requests then get it by `model=name`."""
        request = {"lora_name": name, "lora_path": _located(path), "model": model, "load_inplace": replace}
        await self._transport.as_admin("POST", "/v1/load_lora_adapter", request)

    async def unload_adapter(self, name: str) -> None:
        await self._transport.as_admin("POST", "/v1/unload_lora_adapter", {"lora_name": name})

    async def update_weights(
        self, weights: Source | Tensors, *, model: str | None = None, version: str | int | None = None
    ) -> str:
        """From a checkpoint's folder, or from all its tensors. Returns the version that streams report."""
        request: Json = {"model": model, "weight_version": version}
        if isinstance(weights, str | os.PathLike):
            route, request = "/update_weights_from_disk", request | {"model_path": _located(weights)}
        else:
            route, request = "/update_weights_from_upload", request | await self._upload(weights)
        return str((await self._transport.as_admin("POST", route, request))["weight_version"])

    async def sleep(self, *, model: str | None = None, level: int = 1, abort: bool = False) -> None:
        """Frees the model's devices once its open streams have ended, or with `abort` have been cancelled."""
        request = {"model": model, "level": level, "mode": "abort" if abort else "wait"}
        await self._transport.as_admin("POST", "/sleep", request)

    async def wake_up(self, *, model: str | None = None) -> None:
        await self._transport.as_admin("POST", "/wake_up", {"model": model})

    async def add_model(self, model: Source, **settings: Any) -> None:
        """`settings` are those of an entry of `models`."""
        entry = json.loads(json.dumps({"model": _located(model), **settings}, default=_located))
        await self._transport.as_admin("POST", "/v1/models", entry)

    async def remove_model(self, name: str, *, abort: bool = False) -> None:
        """Once its open streams have ended, or with `abort` have been cancelled."""
        route = f"/v1/models/{quote(name, safe='').replace('.', '%2E')}"
        await self._transport.as_admin("DELETE", route + "?mode=abort" * abort)

    async def _upload(self, tensors: Tensors) -> Json:
        """The next shard is made while the last one travels."""
        upload = (await self._transport.as_admin("POST", "/v1/weight_uploads"))["upload"]
        shards, sizes = _shards(tensors), list[int]()
        shard = await asyncio.to_thread(next, shards, None)
        if shard is None:
            raise InvalidRequestError("There are no tensors.")
        while shard is not None:
            sizes.append(len(shard))
            sending = self._transport.upload(upload, len(sizes) - 1, shard)
            shard, _ = await asyncio.gather(asyncio.to_thread(next, shards, None), sending)
        return {"upload": upload, "sizes": sizes}


class Admin:
    """The methods of `AsyncAdmin`, blocking."""

    def __init__(self, admin: AsyncAdmin) -> None:
        self._admin = admin

    def load_adapter(
        self, name: str, path: Source, *, model: str | None = None, replace: bool = False
    ) -> None:
        wait(self._admin.load_adapter(name, path, model=model, replace=replace))

    def unload_adapter(self, name: str) -> None:
        wait(self._admin.unload_adapter(name))

    def update_weights(
        self, weights: Source | Tensors, *, model: str | None = None, version: str | int | None = None
    ) -> str:
        return wait(self._admin.update_weights(weights, model=model, version=version))

    def sleep(self, *, model: str | None = None, level: int = 1, abort: bool = False) -> None:
        wait(self._admin.sleep(model=model, level=level, abort=abort))

    def wake_up(self, *, model: str | None = None) -> None:
        wait(self._admin.wake_up(model=model))

    def add_model(self, model: Source, **settings: Any) -> None:
        wait(self._admin.add_model(model, **settings))

    def remove_model(self, name: str, *, abort: bool = False) -> None:
        wait(self._admin.remove_model(name, abort=abort))


def _located(source: Source) -> str:
    """A relative path that exists here is meant from here."""
    path = Path(os.path.expanduser(source))
    return str(path.absolute()) if os.path.exists(path) else os.fspath(source)


def _shards(tensors: Tensors) -> Iterator[bytes]:
    """As safetensors files. A tied tensor comes twice, as `state_dict()` has it."""
    from safetensors.torch import save

    shard: dict[str, Any] = {}
    storages: set[int] = set()
    for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
        if not hasattr(tensor, "untyped_storage"):
            raise InvalidRequestError(
                f"The weights must be torch tensors; {name!r} is a {type(tensor).__name__}."
            )
        own = tensor.detach().cpu().contiguous()
        shard[name] = own.clone() if own.untyped_storage().data_ptr() in storages else own
        storages.add(own.untyped_storage().data_ptr())
        if sum(each.nbytes for each in shard.values()) >= _SHARD_BYTES:
            yield save(shard)
            shard, storages = {}, set()
    if shard:
        yield save(shard)
