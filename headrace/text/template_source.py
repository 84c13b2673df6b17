"""Finds the Jinja source of a chat template: the user's, the model's own, or a named one."""

import json
import os
import re
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from headrace.models.files import model_name, read_json
from headrace.protocol.errors import StartupError
from headrace.text.tekken import tekken_template

# The first whose pattern is in the model's id is chosen.
NAMED = {
    "llama3": r"llama[-_ ]?3(?![0-9]*b)",
    "llama2": r"llama",
    "mistral": r"mi[sx]tral",
    "qwen": r"qwen|qwq",
    "phi": r"(?<![a-z])phi(?![a-z])",
    "gemma": r"gemma",
    "chatml": r"",
}


class Source(NamedTuple):
    jinja: str
    is_own: bool = False
    for_tools: str | None = None  # a second template that some models have


def find_source(folder: Path, model_id: str, choice: str | None, tekken: Path | None = None) -> Source:
    """`choice` is a name, a file, or a template itself. `tekken` is the tokenizer's tekken.json."""
    own = _own(folder) if not choice or choice.isidentifier() else {}
    if choice and choice in own and choice not in NAMED:
        return Source(own[choice], is_own=True)
    if choice:
        return Source(_named(choice) if choice in NAMED else _users(choice))
    if "default" in own:
        return Source(own["default"], True, own.get("tool_use"))
    if tekken:
        return Source(tekken_template(tekken), is_own=True)
    names = (Path(model_id).name, model_name(folder))
    found = (key for name in names for key in NAMED if NAMED[key] and re.search(NAMED[key], name, re.I))
    return Source(_named(next(found, "chatml")), False, own.get("tool_use"))


def _named(name: str) -> str:
    return files("headrace.text").joinpath("templates", f"{name}.jinja").read_text()


def _own(folder: Path) -> dict[str, str]:
    """The model's templates by name. Files come before those in its configs."""
    by_name = {file.stem: _read(file) for file in folder.glob("additional_chat_templates/*.jinja")}
    if (file := folder / "chat_template.jinja").exists():
        return by_name | {"default": _read(file)}
    source = read_json(folder / "chat_template.json").get("chat_template") or read_json(
        folder / "tokenizer_config.json"
    ).get("chat_template")
    if isinstance(source, list):
        source = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
    stated = source if isinstance(source, dict) else {"default": source}
    return {name: text for name, text in stated.items() if text and isinstance(text, str)} | by_name


def is_literal(choice: str) -> bool:
    return "{" in choice


def _users(choice: str) -> str:
    if not is_literal(choice) and not Path(os.path.expanduser(choice)).exists():
        raise StartupError(
            f"--chat-template {choice!r} is not a file, a template, or one of {', '.join(NAMED)}."
        )
    text = choice if is_literal(choice) else _read(Path(os.path.expanduser(choice)))
    if "{%" in text or ("{{" in text and "messages" in text):
        return text
    if "{user}" not in text:
        raise StartupError(
            "--chat-template must be Jinja that reads `messages`, or have a {user} placeholder."
        )
    # An editor ends a file with a newline, which here would end the prompt.
    return _from_placeholders(text if "{assistant}" in text else text.removesuffix("\n") + "{assistant}\n")


def _from_placeholders(text: str) -> str:
    """The text is one exchange. Later ones repeat it without the lines up to that of {system}."""
    if "{system}" not in text:
        text = text.replace("{user}", "{system_then}{user}", 1)
    opening, _, closing = text.partition("{assistant}")
    later = re.sub(r"\A(?:(?!\{user\}).)*\{system\}(?:(?!\{user\})[^\n])*\n+", "", opening, flags=re.S)

    def written(part: str) -> str:
        values = {
            "system": "pending.system",
            "system_then": "(pending.system ~ '\\n\\n' if pending.system else '')",
            "user": "message.content",
        }
        pieces = re.split(r"\{(system|system_then|user)\}", part)
        terms = [
            values[each] if i % 2 else json.dumps(each, ensure_ascii=False) for i, each in enumerate(pieces)
        ]
        return "{{ " + " ~ ".join(terms) + " }}"

    return (
        "{% set pending = namespace(system='', first=true) %}{% for message in messages %}"
        "{% if message.role == 'system' %}"
        "{% set pending.system = (pending.system ~ '\\n\\n' if pending.system else '') ~ message.content %}"
        f"{{% elif message.role == 'assistant' %}}{{{{ message.content }}}}{written(closing)}"
        f"{{% else %}}{{% if pending.first or pending.system %}}{written(opening)}"
        f"{{% else %}}{written(later)}{{% endif %}}"
        "{% set pending.system = '' %}{% set pending.first = false %}{% endif %}{% endfor %}"
    )


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"{file} cannot be read: {error}") from None
