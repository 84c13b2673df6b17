"""Copies of adapters and weights in Ray's object store. The manager owns them, and replicas fetch them."""

import asyncio
import logging
import secrets
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError

from headrace.protocol.admin import MAX_SHARDS
from headrace.protocol.errors import InvalidRequestError, NotFoundError, StartupError, TooLargeError
from headrace.protocol.registry import Files

logger = logging.getLogger("ray.serve.headrace.depot")  # so that it reaches Serve's log of the actor

_PIECE_BYTES = 16 << 20
_MOST_OF_THE_STORE = 1 / 3  # for a copy of files that are on disk too
_UPLOAD_IDLE_S = 600

# For each file's name, the object of each piece by its offset.
Pieces = dict[str, dict[int, Any]]


class Depot:
    def __init__(self) -> None:
        self._copies: dict[str, asyncio.Future[Pieces | None]] = {}  # by key
        self._uploads: dict[str, _Upload] = {}
        node_id = ray.get_runtime_context().get_node_id()
        (node,) = (each for each in ray.nodes() if each["NodeID"] == node_id)
        self._most_bytes = _MOST_OF_THE_STORE * node["Resources"].get("object_store_memory", 0)

    def copy(self, files: Files) -> None:
        if files.key not in self._copies:
            self._copies[files.key] = asyncio.create_task(asyncio.to_thread(self._copy, files))

    async def await_copy(self, files: Files) -> None:
        if (
            await self.pieces(files.key) is None and files.folder
        ):  # an earlier try may have been of other files
            self._copies.pop(files.key, None)
            self.copy(files)
            await self.pieces(files.key)

    async def pieces(self, key: str) -> Pieces | None:
        return await asyncio.shield(self._copies[key]) if key in self._copies else None

    def open_upload(self) -> str:
        self._uploads[key := secrets.token_hex(16)] = _Upload()
        return key

    async def add_piece(self, upload: str, shard: int, offset: int, piece: Any) -> None:
        if not 0 <= shard < MAX_SHARDS:
            raise InvalidRequestError(f"An upload has at most {MAX_SHARDS} shards.")
        target, name = self._find(upload), _shard_name(shard)
        if offset == 0:  # it may be sent again
            target.pieces[name], target.sizes[name] = {}, 0
        try:
            target.pieces[name][offset] = await asyncio.to_thread(ray.put, np.frombuffer(piece, np.uint8))
        except RayError as error:
            raise TooLargeError(f"Ray's object store has no room for the weights: {error!s:.200}") from None
        target.sizes[name], target.touched = offset + len(piece), time.monotonic()

    def close_upload(self, upload: str, sizes: list[int]) -> Files:
        source, stated = self._find(upload), {_shard_name(shard): size for shard, size in enumerate(sizes)}
        if source.sizes != stated:
            raise InvalidRequestError("The shards that arrived do not have these `sizes`.", "sizes")
        del self._uploads[upload]
        self._copies[upload] = asyncio.get_running_loop().create_future()
        self._copies[upload].set_result(source.pieces)
        return Files(upload, {name: [size, 0] for name, size in stated.items()})

    def keep_only(self, keys: Collection[str]) -> None:
        self._copies = {key: each for key, each in self._copies.items() if key in keys}
        oldest = time.monotonic() - _UPLOAD_IDLE_S
        self._uploads = {key: each for key, each in self._uploads.items() if each.touched > oldest}

    def _find(self, upload: str) -> "_Upload":
        if upload not in self._uploads:
            raise NotFoundError(
                "There is no such upload. It may have expired: send the weights again.", "upload"
            )
        return self._uploads[upload]

    def _copy(self, files: Files) -> Pieces | None:
        if files.size > self._most_bytes or not files.are_on_disk():
            return None
        try:
            pieces = {name: _put_file(Path(files.folder, name)) for name in files.stamps}
        except (OSError, RayError) as error:
            logger.warning("Replicas will need %s itself, which was not copied: %r", files.folder, error)
            return None
        return pieces if files.are_on_disk() else None


class _Upload:
    def __init__(self) -> None:
        self.pieces: Pieces = {}
        self.sizes: dict[str, int] = {}
        self.touched = time.monotonic()


async def write_pieces(files: Files, pieces: Pieces | None, folder: Path) -> None:
    """On a replica."""
    where = f"in {files.folder} are not on this node as they were" if files.folder else "were uploaded"
    if pieces is None:
        raise StartupError(f"The files {where}, and the cluster has no copy of them.")
    try:
        await asyncio.gather(
            *(asyncio.to_thread(_write_file, folder / name, own) for name, own in pieces.items())
        )
    except (OSError, RayError) as error:
        raise StartupError(f"The files {where}, and their copy cannot be fetched: {error!r:.200}") from None


def _shard_name(shard: int) -> str:
    return f"shard-{shard}.safetensors"


def _put_file(file: Path) -> dict[int, Any]:
    pieces, buffer = {}, np.empty(_PIECE_BYTES, np.uint8)
    with file.open("rb") as content:
        while size := content.readinto(buffer.data):
            pieces[content.tell() - size] = ray.put(buffer[:size])
    return pieces


def _write_file(file: Path, pieces: dict[int, Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    ray.wait(list(pieces.values()), timeout=0)  # which starts fetching them all
    with file.open("wb") as content:
        for offset in sorted(pieces):
            content.write(ray.get(pieces[offset]).data)
