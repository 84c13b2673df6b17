"""A block as a file: a header, then its bytes. docs/cache-tiers.md has the format."""

import os
import re
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

from headrace.engine.tiers.loads import Rows

VERSION = 1
_MAGIC = b"HRKV"
_HEADER = struct.Struct("<4sI32s16s16sIQI")
_NAME = re.compile(r"([0-9a-f]{32})-([0-9]{1,2})-([0-9a-f]{32})\.kv")
HEADER_BYTES = _HEADER.size


class Key(NamedTuple):
    layout: bytes
    group: int
    block_hash: bytes

    @property
    def name(self) -> str:
        return f"{self.layout.hex()}-{self.group}-{self.block_hash.hex()}.kv"


def key_of(name: str) -> Key | None:
    """None for a file that is no block."""
    found = _NAME.fullmatch(name)
    return Key(bytes.fromhex(found[1]), int(found[2]), bytes.fromhex(found[3])) if found else None


def write_block(folder: Path, key: Key, fingerprint: str, block: Rows) -> None:
    """Not synced: a file that a crash has torn fails its checksum. Raises OSError."""
    with open(folder / key.name, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(_header(key, fingerprint, block))
        file.write(block.data)


def read_block(folder: Path, key: Key, fingerprint: str, into: Rows) -> bool:
    """Whether the file is there, whole, and of this version, model and block."""
    try:
        with open(folder / key.name, "rb") as file:
            header = file.read(HEADER_BYTES)
            return file.readinto(into.data) == len(into) and header == _header(key, fingerprint, into)
    except OSError:
        return False


def _header(key: Key, fingerprint: str, block: Rows) -> bytes:
    identity = fingerprint.encode(), key.layout, key.block_hash, key.group
    return _HEADER.pack(_MAGIC, VERSION, *identity, len(block), zlib.crc32(block.data))
