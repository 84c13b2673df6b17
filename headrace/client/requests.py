"""The shapes in which callers may give a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


def conversation(messages: Any) -> Any:
    """A string stands for one user message."""
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages


def is_many(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and not all(isinstance(item, int) for item in prompt)
