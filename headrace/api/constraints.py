"""Turns a request's schema, grammar or tools into one grammar in llguidance's JSON."""

import json
import re
from typing import Any

from llguidance import LLMatcher

from headrace.protocol.errors import InvalidRequestError
from headrace.protocol.requests import Request
from headrace.protocol.tools import Function
from headrace.text import tool_calls
from headrace.text.gbnf import to_lark
from headrace.text.replies import END_THINK, THINK
from headrace.text.tokenizer import Tokenizer

Json = dict[str, Any]
MAX_GRAMMAR_BYTES = 256 << 10
MAX_SCHEMA_DEPTH = 64
MAX_FORCED_CALLS = 16
# No free whitespace, in which a model could go on for ever. A schema cannot override these.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = r"/(.|\n)*/"


def make_grammar(request: Request, tokenizer: Tokenizer, tool_style: str, thinking: str) -> tuple[str, str]:
    """The grammar, or "" for free text, and the field that it comes from."""
    stated, tools = request.constraints(), request.offered_tools()
    if len(stated) > 1:
        fields = " and ".join(f"`{field}`" for field, _, _ in stated)
        raise InvalidRequestError(f"{fields} cannot be used together.", stated[1][0])
    forces = request.forces_a_call
    if stated and forces:
        raise InvalidRequestError(f"`{stated[0][0]}` cannot be used with a forced tool call.", stated[0][0])
    if not (stated or forces or any(tool.strict for tool in tools)):
        return "", ""

    field = stated[0][0] if stated else "tools"
    parts = {"answer": _part(*stated[0])} if stated else {}
    parts |= {f"tool{i}": _schema(_arguments(tool)) for i, tool in enumerate(tools)}
    rules: list[str] = []
    bodies = ["@answer"] if stated else []
    if tools:
        several = request.parallel_tool_calls is not False and not request.named_tool
        marker, rules = _call_rules(tools, tokenizer, tool_style, MAX_FORCED_CALLS - 1 if several else 0)
        bodies.append(f"{marker} calls")
        if not stated and not forces:
            bodies, rules = ["free"], rules + _text_or_calls(marker)
    main = "\n".join([f"start: {_thought(tokenizer, thinking)} ({' | '.join(bodies)})", *rules])
    grammars = [{"lark_grammar": main}, *(part | {"name": name} for name, part in parts.items())]
    grammar = json.dumps({"grammars": grammars}, ensure_ascii=False)
    if len(grammar) > 2 * MAX_GRAMMAR_BYTES:
        raise _too_large(field)
    return grammar, field


def _part(field: str, kind: str, value: Any) -> Json:
    if len(value if isinstance(value, str) else json.dumps(value)) > MAX_GRAMMAR_BYTES:
        raise _too_large(field)
    try:
        match kind:
            case "json":
                return _schema(json.loads(value) if isinstance(value, str) else value)
            case "regex":
                return dict(json.loads(LLMatcher.grammar_from_regex(value))["grammars"][0])
            case "choice":
                return {"lark_grammar": "start: " + " | ".join(map(_literal, value))}
        return {"lark_grammar": to_lark(value)}
    except Exception as error:  # the GBNF reader raises no narrower kind
        raise InvalidRequestError(f"`{field}` cannot be read: {str(error)[:300]}", field) from None


def _too_large(field: str) -> InvalidRequestError:
    return InvalidRequestError(f"`{field}` is over {MAX_GRAMMAR_BYTES >> 10} KiB.", field)


def _schema(schema: Any) -> Json:
    if not isinstance(schema, dict):
        raise ValueError("a schema is a JSON object")
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        inner = (each for part in level for each in (part.values() if isinstance(part, dict) else part))
        level = [each for each in inner if isinstance(each, dict | list)]
    if level:
        raise InvalidRequestError(f"A schema may nest {MAX_SCHEMA_DEPTH} levels deep at most.")
    return {"json_schema": schema | {"x-guidance": _JSON_OPTIONS}}


def _arguments(tool: Function) -> Json:
    """A function takes no argument that it does not list, unless it says so."""
    schema = tool.parameters or {"properties": {}}
    closed = "properties" in schema and not {"allOf", "anyOf", "oneOf", "$ref"} & schema.keys()
    return {"type": "object"} | ({"additionalProperties": False} if closed else {}) | schema


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _marker(tokenizer: Tokenizer, text: str) -> str:
    token_id = tokenizer.token_to_id(text)
    return _literal(text) if token_id is None else f"<[{token_id}]>"


def _thought(tokenizer: Tokenizer, thinking: str) -> str:
    rest = rf"{_ANY_TEXT} {_marker(tokenizer, END_THINK)} /\n{{0,2}}/"
    return {"never": "", "open": rest, "optional": f"({_marker(tokenizer, THINK)} {rest})?"}[thinking]


def _call_rules(tools: list[Function], tokenizer: Tokenizer, style: str, more: int) -> tuple[str, list[str]]:
    """The marker that opens the calls, and the rule `calls` for all that follows it."""

    def any_call(opening: str, closing: str = '"}"', between: str = "") -> str:
        heads = (_literal(opening.replace("NAME", tool.name)) for tool in tools)
        return "call: " + " | ".join(f"{head} {between} @tool{i} {closing}" for i, head in enumerate(heads))

    def repeated(part: str) -> str:
        return f"({part}){{0,{more}}}" if more else ""

    as_object = any_call('{"name": "NAME", "arguments": ')
    if style == "llama":
        rules = ["calls: call " + repeated('"; " call'), any_call('{"name": "NAME", "parameters": ')]
        return "", rules
    if style == "hermes":
        marker, closing = _marker(tokenizer, "<tool_call>"), _marker(tokenizer, "</tool_call>")
        wrapped = rf'wrapped: "\n" call "\n" {closing}'
        return marker, ["calls: wrapped " + repeated(rf'"\n" {marker} wrapped'), wrapped, as_object]
    marker = _marker(tokenizer, "[TOOL_CALLS]")
    if style == "mistral":
        return marker, ["calls: / ?\\[/ call " + repeated('", " call') + ' "]"', as_object]
    return marker, [
        "calls: call " + repeated(f"{marker} call"),
        any_call("NAME", "", _marker(tokenizer, "[ARGS]")),
    ]


def _text_or_calls(marker: str) -> list[str]:
    """Any text, but whatever calls it makes are valid."""
    markers = "|".join(map(re.escape, tool_calls.MARKERS))
    bare = r'\{\s*"(name|type)"' if marker else r"\{"
    text = rf"TEXT: {_ANY_TEXT} & ~/(?s:.*({markers}).*)/ & ~/(?s:\s*{bare}.*)/"  # in any of the formats
    if not marker:
        return ["free: calls | TEXT", text]
    if marker.startswith("<"):
        return [f"free: TEXT ({marker} calls)?", text]
    return ["free: TEXT | head calls", f"head[lazy]: TEXT {marker}", text]
