"""The Lua scripts, and the arguments and replies of those that write for a replica."""

import struct
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from headrace.protocol.spec import StreamSpec
from headrace.streams.keys import OPEN_TTL_S, Keyspace

FENCED = -1  # in place of a last seq: another attempt has the stream, or it has expired


def script(name: str) -> str:
    return files("headrace.streams").joinpath(f"{name}.lua").read_text()


@dataclass(frozen=True, slots=True)
class Claim:
    """The right to write a stream, and all that earlier attempts wrote."""

    spec: StreamSpec
    attempt: str
    last_seq: int = 0
    token_ids: list[int] = field(default_factory=list)
    text_length: int = 0


@dataclass(frozen=True, slots=True)
class Write:
    """Consecutive events, and the recovery state that follows them. Sending it twice does no harm."""

    stream_id: str
    attempt: str
    first_seq: int
    events: list[str]
    first_token: int  # the place of `token_ids` among the generated ids
    token_ids: list[int]
    text_length: int
    ends: bool


def unpack_ids(packed: bytes) -> list[int]:
    return list(struct.unpack(f"<{len(packed) // 4}I", packed))


def append_arguments(keyspace: Keyspace, writes: list[Write]) -> tuple[list[str], list[Any]]:
    keys: list[str] = []
    arguments: list[Any] = [OPEN_TTL_S, keyspace.finished_ttl_s]
    for write in writes:
        keys += keyspace.keys(write.stream_id)
        arguments += (keyspace.channel(write.stream_id), write.attempt, write.first_seq)
        arguments += (4 * write.first_token, struct.pack(f"<{len(write.token_ids)}I", *write.token_ids))
        arguments += (write.text_length, int(write.ends), len(write.events), *write.events)
    return keys, arguments
