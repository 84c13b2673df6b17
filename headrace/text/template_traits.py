"""What a chat template reads of roles, tools and reasoning, and in which form."""

import re
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from headrace.text.call_formats import PYTHONIC, find_call_format

_CALL_ID = "a" * 9


class Traits(NamedTuple):
    reads_strings: bool  # as a message's content, and not only lists of parts
    reads_tools: bool
    reads_calls: bool
    # "quoted": an object, whose strings the template would print without their quotes.
    arguments: Literal["object", "string", "quoted"]
    reads_thinking_parts: bool  # reasoning is a part of a message's content
    has_one_system: bool  # it refuses or drops a system message that is not the first message
    alternates: bool  # it refuses or drops a message of the same role as the one before
    forgets_system: bool  # it drops the system message when a tool's result comes last


@lru_cache(maxsize=8)
def traits_of(template: str) -> Traits:
    reads_calls = "tool_calls" in template
    return Traits(
        reads_strings="Oslo" in _render(template, [{"role": "user", "content": "Oslo"}]),
        reads_tools=re.search(r"""(?<![.'"])\btools\b""", template) is not None,  # not a message's field
        reads_calls=reads_calls,
        arguments=_form_of_arguments(template) if reads_calls else "object",
        reads_thinking_parts=re.search(r"""type['"\]]*\s*==\s*['"]thinking""", template) is not None,
        has_one_system=_loses_message(template, "system"),
        alternates=_loses_message(template, "user"),
        forgets_system=reads_calls and _forgets_system(template),
    )


def _loses_message(template: str, role: str) -> bool:
    """One of this role, before the user's second. False for a template that cannot be tried in this way."""
    before = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "Gone"}]
    added, last = {"role": role, "content": "Bergen"}, {"role": "user", "content": "Oslo"}
    prompt = _render(template, [*before, added, last])
    return not ("Bergen" in prompt and "Oslo" in prompt) and "Oslo" in _render(template, [*before, last])


def _forgets_system(template: str) -> bool:
    opening = [{"role": "system", "content": "Bergen"}, {"role": "user", "content": "Go"}]
    result = {"role": "tool", "tool_call_id": _CALL_ID, "content": "Oslo"}
    prompt = _render(template, [*opening, _calling({}), result])
    return "Oslo" in prompt and "Bergen" not in prompt and "Bergen" in _render(template, opening)


def _form_of_arguments(template: str) -> Literal["object", "string", "quoted"]:
    """Found by trying, since copies of one model's template differ in it."""
    from_object = _render_call(template, {"port": "Bergen"})
    if find_call_format(template) is PYTHONIC and "port=Bergen" in from_object:
        return "quoted"
    is_garbled = not from_object or "{'port'" in from_object
    as_string = '{"port": "Bergen"}'
    return "string" if is_garbled and as_string in _render_call(template, as_string) else "object"


def _render_call(template: str, arguments: Any) -> str:
    return _render(template, [{"role": "user", "content": "Go"}, _calling(arguments)])


def _calling(arguments: Any) -> dict[str, Any]:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "sail", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _render(template: str, messages: list[dict[str, Any]]) -> str:
    """Empty if the template refuses them."""
    try:
        (prompt,), _ = render_jinja_template([messages], chat_template=template, bos_token="", eos_token="")
    except Exception:  # a template is code, and can fail in any way
        return ""
    return str(prompt)
