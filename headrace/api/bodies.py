"""From a request's body to its model. Parsing holds the GIL, so what it would build is counted first."""

import codecs
from typing import TypeVar

import fastapi
import numpy as np
from pydantic import ValidationError

from headrace.api.offload import offload
from headrace.api.responses.request import ResponsesRequest
from headrace.api.uploads import check_size, current_upload
from headrace.protocol.errors import InvalidRequestError, TooLargeError
from headrace.protocol.fields import MAX_KEY_LENGTH, Body, explain
from headrace.protocol.queries import EmbeddingRequest
from headrace.protocol.requests import Request

MAX_CONTAINERS = 50_000  # objects and arrays
MAX_STRINGS = 300_000  # keys included
MAX_VALUES = 2**21
AnyBody = TypeVar("AnyBody", bound=Body)
Routed = TypeVar("Routed", bound=Request | EmbeddingRequest | ResponsesRequest)


async def read_body(http: fastapi.Request, kind: type[AnyBody]) -> tuple[AnyBody, int]:
    """The request and its size in bytes."""
    declared = http.headers.get("content-length", "")
    body = await current_upload.get().read(int(declared) if declared.isdecimal() else 0)
    return await offload(len(body), parse_body, body, kind), len(body)


async def read_request(http: fastapi.Request, kind: type[Routed]) -> tuple[Routed, int]:
    """The same, with the context key from the header if the body has none."""
    request, size = await read_body(http, kind)
    if not (request.context_key or request.prompt_cache_key):
        request.context_key = key_in_header(http, "x-session-id")
    return request, size


def key_in_header(http: fastapi.Request, name: str) -> str:
    key = http.headers.get(name, "").encode("latin-1").decode(errors="backslashreplace")
    if len(key) > MAX_KEY_LENGTH:
        raise InvalidRequestError(f"The header {name} is over {MAX_KEY_LENGTH} characters.")
    return key


def parse_body(body: bytes, kind: type[AnyBody]) -> AnyBody:
    check_json_size(body)
    try:
        return kind.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        raise InvalidRequestError(*explain(error, "The request body")) from None


def check_json_size(body: bytes) -> None:
    if len(body) <= MAX_CONTAINERS:
        return
    check_size(len(body))
    text = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_quote = text == ord('"')
    syntax = text[~np.logical_xor.accumulate(is_quote)].tobytes()  # what is outside the strings
    for name, count, most in (
        ("objects and arrays", syntax.count(b"{") + syntax.count(b"["), MAX_CONTAINERS),
        ("strings", np.count_nonzero(is_quote) // 2, MAX_STRINGS),
        ("values", syntax.count(b","), MAX_VALUES),
    ):
        if count > most:
            raise TooLargeError(f"The request body has {count:,} JSON {name}; the most is {most:,}.")
