"""One stream's request with every default filled in: what Redis stores and a replica runs."""

import json
import math
from array import array
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

import orjson

from headrace.protocol.errors import HeadraceError

# Version 1 is still read. Its release fails on an unknown field, and leaves another version alone.
RECORD_VERSION = 2
# Stored apart, once for all the choices of a prompt.
SHARED_FIELDS = ("prompt_ids", "grammar", "images")

Part = TypeVar("Part")


@dataclass(frozen=True, slots=True)
class SamplingParams:
    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    min_tokens: int = 0


@dataclass(frozen=True, slots=True)
class StreamOptions:
    max_token_latency_ms: float = 30.0
    batch_size: int | None = None
    buffer_size: int = 100
    stream_partial_tokens: bool = False
    include_timing: bool = True
    skip_special_tokens: bool = True
    emit_tokens: bool = True
    include_confidence: bool = False
    min_confidence: float = 0.0
    min_token_interval_ms: float = 0.0
    timeout_ms: float | None = None
    speculative: bool = False


@dataclass(frozen=True, slots=True)
class PromptImage:
    data: str  # the file, in base64
    digest: str  # of the file and the grid
    rows: int  # these two are its `Grid`
    columns: int
    start: int  # where its placeholder is in the prompt
    end: int


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """What to look for in the output, beside its text."""

    tools: list[str] = field(default_factory=list)
    parallel_tool_calls: bool = True
    thinking: str = "never"  # or "optional": the reply may open with reasoning; or "open": the prompt has
    call_format: str = ""  # a name in CALL_FORMATS. Empty in the records of the first release
    reasoning_format: str = ""  # a name in REASONING_FORMATS
    # By tool and argument, for the formats that do not quote every string.
    argument_types: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    continues: bool = False  # the prompt ends inside the reasoning's or the answer's text
    end_text: str = ""  # the stop string that ends a turn, which is the template's and not the caller's


@dataclass(frozen=True, slots=True)
class StreamSpec:
    """A new field has a default that means what older records meant."""

    id: str
    index: int
    fingerprint: str
    created: float
    prompt_ids: list[int]
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    options: StreamOptions = field(default_factory=StreamOptions)
    eos_token_ids: list[int] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    stop: list[str] = field(default_factory=list)
    context_key: str = ""
    cache_salt: str = ""
    grammar: str = ""  # in llguidance's JSON
    reply: ReplyFormat = field(default_factory=ReplyFormat)
    images: list[PromptImage] = field(default_factory=list)
    prompt_logprobs: int | None = None
    priority: int = 0
    tenant: str = ""
    pooling: str = ""  # mean, cls or lasttoken, for a stream whose result is the prompt's embedding
    short_context: int = 0  # that of `ModelInfo`, on which the block hashes depend
    # Three keys in the registry, and the revision of it that they are from.
    model: str = ""
    weights: str = ""
    adapter: str = ""
    revision: int = 0
    weight_version: str = ""  # what callers know the weights by, in a cluster that can update them
    traceparent: str = ""  # of its request's span, if that is traced

    @property
    def deadline(self) -> float:
        """On the clock of `created`."""
        return self.created + (self.options.timeout_ms or math.inf) / 1000

    def to_json(self) -> str:
        try:
            return orjson.dumps(self, option=orjson.OPT_NON_STR_KEYS).decode()
        except TypeError:  # a seed of over 64 bits, or half a surrogate pair
            return json.dumps(
                self,
                default=lambda part: {name: getattr(part, name) for name in part.__slots__},
                separators=(",", ":"),
            )

    @classmethod
    def from_json(cls, text: str | bytes) -> "StreamSpec":
        """Skips the fields that it does not know. Raises HeadraceError if the rest is no stream."""
        try:
            with suppress(orjson.JSONDecodeError, TypeError):  # what orjson could not write, it cannot read
                return _build_spec(orjson.loads(text))
            return _build_spec(json.loads(text))
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
            raise HeadraceError(f"A stream's record cannot be read: {error!r:.200}") from error


def _build_spec(stored: dict[str, Any]) -> StreamSpec:
    sampling = stored["sampling"]
    sampling["logit_bias"] = {int(token): float(bias) for token, bias in sampling["logit_bias"].items()}
    stored["sampling"] = _build(SamplingParams, sampling)
    stored["options"] = _build(StreamOptions, stored["options"])
    stored["reply"] = _build(ReplyFormat, stored.get("reply", {}))
    stored["images"] = [_build(PromptImage, image) for image in stored.get("images", ())]
    spec = _build(StreamSpec, stored)
    array("I", spec.prompt_ids + spec.eos_token_ids + spec.stop_token_ids)  # raises unless all are token ids
    "".join(spec.stop + spec.reply.tools)  # and unless all are strings
    return spec


def _build(kind: type[Part], stored: dict[str, Any]) -> Part:
    types = _field_types(kind)  # type: ignore[arg-type]
    if not stored.keys() <= types.keys():
        stored = {name: value for name, value in stored.items() if name in types}
    for name, value in stored.items():
        if not isinstance(value, types[name]):
            raise TypeError(f"`{name}` is a {type(value).__name__}")
    return kind(**stored)


@cache
def _field_types(kind: type) -> dict[str, tuple[type, ...]]:
    assert is_dataclass(kind)
    types = {}
    for each in fields(kind):
        options = get_args(each.type) if isinstance(each.type, UnionType) else (each.type,)
        plain: tuple[Any, ...] = tuple(get_origin(option) or option for option in options)
        types[each.name] = (*plain, int) if float in plain else plain
    return types
