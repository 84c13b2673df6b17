"""Turns a request's streams into what Redis stores, and back. A prompt's choices share one copy of it."""

from dataclasses import replace
from hashlib import blake2b
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from headrace.protocol.errors import HeadraceError
from headrace.protocol.events import make_event, to_json
from headrace.protocol.spec import RECORD_VERSION, SHARED_FIELDS, StreamSpec

NEWER_RECORD = "newer_record"


class SharedPrompt(NamedTuple):
    name: str
    request: str  # the first choice's, whole
    stream_ids: list[str]


class Records(NamedTuple):
    streams: list[tuple[Any, ...]]  # calls of create.lua
    prompts: list[SharedPrompt]
    size: int  # in bytes, roughly


class Kept(NamedTuple):
    """The record of a background response, which is stored with its stream."""

    record: bytes
    ttl_s: int  # from the stream's end


def make_records(specs: list[StreamSpec], kept: Kept | None = None) -> Records:
    streams, prompts, size = [], [], len(kept.record) if kept else 0
    keeping = ("response", kept.record, "kept_s", kept.ttl_s) if kept else ()
    for _, group in groupby(specs, attrgetter(*SHARED_FIELDS)):
        choices = list(group)
        request = choices[0].to_json()
        size += len(request)
        if len(choices) == 1:
            streams.append(_stream(choices[0], request, *keeping))
            continue
        name = blake2b(request.encode(), digest_size=16).hexdigest()
        prompts.append(SharedPrompt(name, request, [spec.id for spec in choices]))
        for spec in choices:
            own = replace(spec, prompt_ids=[], grammar="", images=[]).to_json()
            streams.append(_stream(spec, own, "prompt", name))
            size += len(own)
    return Records(streams, prompts, size)


def parse_record(stream_id: str, version: bytes, request: bytes | None = None) -> StreamSpec:
    if version not in (b"1", b"%d" % RECORD_VERSION):
        raise HeadraceError(
            f"Stream {stream_id} has record version {version.decode(errors='replace')}, "
            f"and this release reads up to {RECORD_VERSION}.",
            code=NEWER_RECORD,
        )
    return StreamSpec.from_json(request or b"")


def with_prompt(spec: StreamSpec, shared: StreamSpec) -> StreamSpec:
    return replace(spec, **{name: getattr(shared, name) for name in SHARED_FIELDS})


def _stream(spec: StreamSpec, request: str, *more: Any) -> tuple[Any, ...]:
    num_tokens = len(spec.prompt_ids)
    start = make_event(
        "start", 0, spec.index, prompt_tokens=num_tokens, max_tokens=spec.max_tokens, seed=spec.sampling.seed
    )
    if spec.weight_version:
        start["weight_version"] = spec.weight_version
    # Enough to end the stream without reading its request.
    outline = ("index", spec.index, "created", spec.created, "prompt_tokens", num_tokens)
    return spec.id, ("v", RECORD_VERSION, "request", request, *outline, *more), to_json(start)
