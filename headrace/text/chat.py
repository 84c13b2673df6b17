"""From chat messages to a prompt's token ids."""

from collections.abc import Callable, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from headrace.protocol.errors import InvalidRequestError, StartupError
from headrace.text import history, tool_prompts
from headrace.text.control import ControlTokens
from headrace.text.format_choice import choose_formats
from headrace.text.reasoning_prompts import effort_variables, thinking_after, with_thinking_part
from headrace.text.template_source import find_source
from headrace.text.template_traits import traits_of
from headrace.text.tokenizer import Tokenizer
from headrace.text.turn_order import in_readable_order

Json = dict[str, Any]
_MAX_CAUSE_CHARS = 400  # of a template's error, which may quote the whole prompt
_RESERVED = frozenset(
    [
        "messages",
        "conversations",
        "tools",
        "chat_template",
        "add_generation_prompt",
        "continue_final_message",
        "return_assistant_tokens_mask",
    ]
)


class ChatPrompt(NamedTuple):
    ids: list[int]
    thinking: str  # these two as in ReplyFormat
    continues: bool


class ChatTemplate:
    """`choice` is the setting `chat_template`. `image_marker` stands for an image, if the model takes them.

    A model whose own template is broken still loads, and refuses only chat requests.
    """

    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        model_id: str = "",
        choice: str | None = None,
        image_marker: str = "",
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        self._source = find_source(folder, model_id, choice, tokenizer.tekken)
        self.jinja = self._source.jinja
        self._tokenizer, self._image_marker = tokenizer, image_marker
        self._reads_parts = bool(image_marker) and self._source.is_own
        both = self.jinja + (self._source.for_tools or "")
        self._control = ControlTokens(tokenizer, both)
        self.call_format, self.reasoning_format = choose_formats(
            both, tokenizer, tool_call_parser, reasoning_parser
        )
        self.end_token_ids: list[int] = []
        self.end_text = ""  # what ends a turn, where that is not a token
        try:
            self._find_end_of_turn()
        except InvalidRequestError as error:
            if choice and isinstance(error.__cause__, TemplateSyntaxError):
                raise StartupError(
                    f"--chat-template, line {error.__cause__.lineno}: {error.__cause__}"
                ) from None

    def prompt(
        self,
        messages: list[Json],
        add_generation_prompt: bool = True,
        check: Callable[[str], None] | None = None,
        add_special_tokens: bool | None = None,
        **options: Any,
    ) -> ChatPrompt:
        """A control token in a message stays text. The options are those of `render`.

        `check` sees the prompt's text before it is tokenized, and may refuse it.
        """
        text = self._render(messages, add_generation_prompt, **options)
        if check:
            check(self._control.reveal(text))
        ids = self._control.encode(text, bool(add_special_tokens))
        if add_special_tokens is None:
            # The model's own template knows whether it wants a BOS; any other leaves that to the tokenizer.
            add_special_tokens = not self._source.is_own or ids[:1] == [self._tokenizer.bos_id]
        prefill = ""
        if options.get("continue_final_message"):
            prefill = self._control.disguise(_joined(_with_parts(messages[-1])["content"]))
        return ChatPrompt(
            self._tokenizer.with_bos(ids) if add_special_tokens else ids,
            thinking_after(text, prefill, self.reasoning_format),
            continues=bool(prefill.strip()),
        )

    def encode(self, messages: list[Json], add_generation_prompt: bool = True, **options: Any) -> list[int]:
        """The ids of `prompt`."""
        return self.prompt(messages, add_generation_prompt, **options).ids

    def render(self, messages: list[Json], add_generation_prompt: bool = True, **options: Any) -> str:
        """The options: `tools`, `variables`, `reasoning_effort` and `continue_final_message`."""
        return self._control.reveal(self._render(messages, add_generation_prompt, **options))

    def _render(
        self,
        messages: list[Json],
        add_generation_prompt: bool,
        tools: list[Json] | None = None,
        variables: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        continue_final_message: bool | None = None,
    ) -> str:
        if not messages:
            raise InvalidRequestError("There must be at least one message.", "messages")
        if reserved := _RESERVED.intersection(variables := variables or {}):
            raise InvalidRequestError(
                f"`chat_template_kwargs` cannot set {min(reserved)}.", "chat_template_kwargs"
            )
        if reasoning_effort:
            variables = effort_variables(reasoning_effort, variables, self.reasoning_format)
        source = (self._source.for_tools if tools else None) or self.jinja
        try:
            messages, tools = self._fitted(messages, tools, source)
            variables = self._tokenizer.named_tokens | self._control.disguise(dict(variables))
        except RecursionError:
            raise InvalidRequestError("The request's JSON is nested too deeply.", "messages") from None
        try:
            (prompt,), _ = render_jinja_template(
                [messages],
                tools=tools,
                chat_template=source,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=bool(continue_final_message),
                **variables,
            )
        except Exception as error:  # a template is code, and can fail in any way
            cause = self._control.reveal(str(error))[:_MAX_CAUSE_CHARS] or type(error).__name__
            raise InvalidRequestError(f"The model's chat template failed: {cause}", "messages") from error
        return str(prompt)

    def _fitted(
        self, messages: list[Json], tools: list[Json] | None, source: str
    ) -> tuple[list[Json], list[Json] | None]:
        """As the template reads them."""
        messages, traits = list(map(_with_parts, messages)), traits_of(source)
        only_parts = self._reads_parts and not traits.reads_strings

        def keeps_parts(message: Json) -> bool:
            """Some templates read a list only where an image can be."""
            return only_parts or (self._reads_parts and any(map(_is_image, message["content"])))

        # The template may join them, and two halves would make a control token.
        messages = [
            each | {"content": _merged(each["content"])} if keeps_parts(each) else each for each in messages
        ]
        if len(messages) > 1 and (traits.has_one_system or traits.alternates or traits.forgets_system):
            # Either way that makes a blank line, since `_joined` gives each part a line.
            messages = in_readable_order(messages, traits, separator="\n\n" if only_parts else "")
        is_plain = all(len(message) == 2 and message["role"] != "tool" for message in messages)
        if not is_plain:
            messages = history.tidied(messages)
        # From here on, a control token is one that we or the template wrote.
        messages, tools = self._control.disguise([messages, tools or None])
        if not is_plain:
            messages = tool_prompts.with_calls(messages, self.call_format, traits)
        if tools:
            messages, tools = tool_prompts.with_tools(messages, tools, self.call_format, traits)
        for message in messages:
            if keeps_parts(message):
                message["content"] = _merged(message["content"], "" if only_parts else "\n")
            else:
                message["content"] = _joined(message["content"], self._image_marker)
        return list(map(with_thinking_part, messages)) if traits.reads_thinking_parts else messages, tools

    def _find_end_of_turn(self) -> None:
        own = map(self._tokenizer.token_to_id, self.call_format.end_markers)
        self.end_token_ids = [token_id for token_id in own if token_id is not None]
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Goodbye"}]
        tail = self.render(turns, add_generation_prompt=False).partition("Goodbye")[2].strip()
        if (token_id := self._tokenizer.leading_token(tail)) is not None:
            self.end_token_ids.insert(0, token_id)
        elif not self._source.is_own:
            self.end_text = tail


def _with_parts(message: Json) -> Json:
    """`content` is a list of parts, and a null field is absent."""
    content = message.get("content") or ""
    fields = {key: value for key, value in message.items() if value is not None}
    return fields | {"content": [{"type": "text", "text": content}] if isinstance(content, str) else content}


def _merged(parts: list[Json], separator: str = "") -> list[Json]:
    merged: list[Json] = []
    for is_text, run in groupby(parts, lambda part: part.get("type") == "text"):
        alike = list(run)
        merged += [{"type": "text", "text": separator.join(map(_part_text, alike))}] if is_text else alike
    return merged


def _joined(parts: list[Json], image_marker: str = "") -> str:
    return "\n".join((image_marker or "<image>") if _is_image(part) else _part_text(part) for part in parts)


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image"


def _part_text(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise InvalidRequestError('Each content part must be {"type": "text", "text": "..."}.', "messages")
