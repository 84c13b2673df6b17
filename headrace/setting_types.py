"""How a setting is read from the text of a flag or a variable."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, JsonValue, SecretStr
from pydantic_core import from_json
from pydantic_settings import NoDecode

from headrace.protocol.admin import Name, Source
from headrace.protocol.options import Options


def _from_json(value: Any) -> Any:
    try:
        return from_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None


_FROM_JSON = BeforeValidator(_from_json)
JsonOptions = Annotated[Options, NoDecode, _FROM_JSON]
JsonObject = Annotated[dict[str, JsonValue], NoDecode, _FROM_JSON]
JsonObjects = Annotated[list[dict[str, JsonValue]], NoDecode, _FROM_JSON]
_SPLIT = BeforeValidator(lambda value: value.replace(",", " ").split() if isinstance(value, str) else value)
Hosts = Annotated[list[str], NoDecode, _SPLIT]


def _json_or_split(value: Any) -> Any:
    """vLLM takes these lists as JSON."""
    if not isinstance(value, str):
        return value
    return from_json(value) if value.lstrip().startswith("[") else value.replace(",", " ").split()


def _origin(text: str) -> str:
    """As a browser writes it."""
    if not re.fullmatch(r"\*|null|[A-Za-z][\w+.-]*://[^/\s*]+/?", text):
        raise ValueError("must be *, or a scheme and a host, such as https://app.example")
    return text.removesuffix("/").lower()


Names = Annotated[list[str], NoDecode, BeforeValidator(_json_or_split)]
Origins = Annotated[list[Annotated[str, AfterValidator(_origin)]], NoDecode, BeforeValidator(_json_or_split)]


def _otlp_endpoint(text: str) -> str:
    if not re.fullmatch(r"https?://[^/\s]+(/\S*)?|grpc://[^/\s]+/?|[^/\s]+:\d+", text):
        raise ValueError("must look like http://HOST:4317 (gRPC) or http://HOST:4318/v1/traces (HTTP)")
    return text


OtlpEndpoint = Annotated[str, AfterValidator(_otlp_endpoint)]


def _named_paths(value: Any) -> Any:
    """vLLM's forms: each is name=path, or an object with a `name` and a `path`."""
    if isinstance(value, str):
        value = _from_json(value) if value.lstrip().startswith(("[", "{")) else value.split(",")
    if isinstance(value, dict) and not {"name", "path"} <= value.keys():
        return value
    paths = {}
    for each in value if isinstance(value, list) else [value]:
        each = _from_json(each) if str(each).lstrip().startswith("{") else each
        name, path = (
            (each.get("name"), each.get("path")) if isinstance(each, dict) else str(each).partition("=")[::2]
        )
        if not (isinstance(name, str) and isinstance(path, str) and name.strip() and path.strip()):
            raise ValueError("must be name=path for each adapter")
        if name.strip() in paths:
            raise ValueError(f"has the name {name.strip()!r} twice")
        paths[name.strip()] = path.strip()
    return paths


NamedPaths = Annotated[dict[Name, Source], NoDecode, BeforeValidator(_named_paths)]


def _fits_a_header(key: SecretStr) -> SecretStr:
    text = key.get_secret_value()
    if not (text and text.isascii() and text.isprintable() and " " not in text):
        raise ValueError("must be printable ASCII without spaces, and not empty")
    return key


Key = Annotated[SecretStr, AfterValidator(_fits_a_header)]
Keys = Annotated[list[Key], NoDecode, _SPLIT]
_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_DTYPES = {"half": "float16", "float": "float32"}


def _count(value: Any) -> Any:
    """As vLLM reads it: 4k is 4,000, and 4K is 4,096."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", str(value).strip())
    return int(Decimal(match[1]) * _MULTIPLES[match[2]]) if match else value


def _context(value: Any) -> Any:
    return None if str(value).lower() in ("-1", "auto") else _count(value)


def _kv_cache_dtype(value: Any) -> str:
    name = str(value).lower()
    if name not in ("auto", "fp8", "fp8_e4m3"):
        raise ValueError(f"must be auto, fp8 or fp8_e4m3, not {name}")
    return name.removesuffix("_e4m3")


SUFFIXED = BeforeValidator(_count)
SUFFIXED_OR_AUTO = BeforeValidator(_context)
Dtype = Annotated[
    Literal["auto", "bfloat16", "int16", "float16", "float32"],
    BeforeValidator(lambda value: _DTYPES.get(str(value), value)),
]
CpuVariant = Literal["auto", "portable", "arm_dotprod", "avx2", "avx512_bw", "avx512", "avx512_bf16", "amx"]
KvCacheDtype = Annotated[Literal["auto", "fp8"], BeforeValidator(_kv_cache_dtype)]
