"""Reads tool calls in the Hermes and Qwen, Llama 3 and Mistral formats."""

import json
import re
from typing import Any, NamedTuple

MARKERS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>")
TOKENS = (*MARKERS, "</tool_call>", "[ARGS]")  # which a tokenizer may count as special
_BETWEEN = re.compile(r"(?:[\s;]|</?tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>)*")
_NAME = re.compile(r"([\w.-]+)(?:\[ARGS\])?\s*(?=\{)")


def _refuse(constant: str) -> None:
    raise ValueError(constant)


_DECODER = json.JSONDecoder(parse_constant=_refuse, strict=False)


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


def read_calls(text: str, tools: list[str]) -> tuple[list[Call], str]:
    """The calls that `text` begins with, and the rest. What is not a whole call of a known tool is rest."""
    calls: list[Call] = []
    end = 0
    while True:
        between = _BETWEEN.match(text, end)
        assert between is not None
        try:
            found, end = _read(text, between.end(), tools)
        except (ValueError, RecursionError):
            rest = text[end:].lstrip().removeprefix("</tool_call>").lstrip() if calls else text
            return calls, rest
        calls += found


def _read(text: str, start: int, tools: list[str]) -> tuple[list[Call], int]:
    named = _NAME.match(text, start)
    value, end = _DECODER.raw_decode(text, named.end() if named else start)
    if named:
        value = {"name": named[1], "arguments": value}
    return [_call(each, tools) for each in (value if value and isinstance(value, list) else [value])], end


def _call(value: Any, tools: list[str]) -> Call:
    if not isinstance(value, dict) or value.get("name") not in tools:
        raise ValueError("no known tool")
    arguments = value.get("arguments", value.get("parameters")) or {}
    arguments = _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("no object")
    written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return Call(value["name"], written.encode(errors="backslashreplace").decode())  # of a lone surrogate
