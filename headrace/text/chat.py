"""From chat messages to a prompt's token ids."""

from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from headrace.models.files import read_json
from headrace.protocol.errors import InvalidRequestError, StartupError
from headrace.text.control import ControlTokens
from headrace.text.tokenizer import Tokenizer


class ChatTemplate:
    """The model's own template. A model without a usable one still loads, and refuses only chat requests."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._source = _read_source(folder)
        self._named_tokens = tokenizer.named_tokens
        self._control = ControlTokens(tokenizer)

    def encode(self, messages: list[dict[str, Any]], add_generation_prompt: bool = True) -> list[int]:
        """The template decides on BOS; the tokenizer adds none. A control token in a message stays text."""
        if not self._source:
            raise InvalidRequestError(
                "The model has no chat template: send a prompt instead of messages.", "messages"
            )
        if not messages:
            raise InvalidRequestError("There must be at least one message.", "messages")
        messages = [_plain(message) for message in messages]
        try:
            (prompt,), _ = render_jinja_template(
                [self._control.disguise(messages)],
                chat_template=self._source,
                add_generation_prompt=add_generation_prompt,
                **self._named_tokens,
            )
        except Exception as error:  # a template is code, and can fail in any way
            cause = self._control.reveal(str(error)) or type(error).__name__
            raise InvalidRequestError(f"The model's chat template failed: {cause}", "messages") from None
        return self._control.encode(prompt)


def _read_source(folder: Path) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        try:
            return file.read_text(encoding="utf-8")
        except (OSError, UnicodeDecodeError) as error:
            raise StartupError(f"{file} cannot be read: {error}") from None
    source = read_json(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(source, list):
        source = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
    if isinstance(source, dict):
        source = source.get("default")
    return source if isinstance(source, str) else None


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    """The shape that templates expect: `content` is a string, and a null field is absent."""
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(map(_part_text, content))
    fields = {key: value for key, value in message.items() if value is not None}
    return fields | {"content": "" if content is None else content}


def _part_text(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise InvalidRequestError('Each content part must be {"type": "text", "text": "..."}.', "messages")
