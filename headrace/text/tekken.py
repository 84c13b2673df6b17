"""Mistral's tekken.json: ranked byte strings after a block of control tokens, and a chat format's version."""

from base64 import b64decode
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from headrace.models.files import TEKKEN, read_json
from headrace.protocol.errors import StartupError
from headrace.text.spelling import byte_level_token

NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_CHAT_VERSIONS = ("v3", "v7", "v11", "v13", "v15")
# Of a file that does not list its own, as those up to v7 need not.
_FIRST_CONTROL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def find_tekken(path: Path) -> Path | None:
    """In a tokenizer's folder, or the file itself."""
    file = path if path.is_file() else path / TEKKEN
    return file if "tekken" in file.name and file.is_file() else None


def read_tekken(file: Path) -> tokenizers.Tokenizer:
    content = read_json(file)
    try:
        return _backend(content)
    except Exception as error:  # `tokenizers` raises no narrower type
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:300]
        raise StartupError(f"{file} is not a valid tokenizer: {cause}") from None


def tekken_template(file: Path) -> str:
    """Only the text of the file's own version, since a template's markers tell its formats."""
    content = read_json(file)
    version = content.get("config", {}).get("version")
    if version not in _CHAT_VERSIONS:
        known = ", ".join(_CHAT_VERSIONS)
        raise StartupError(
            f"{file} has the chat format {version!r}, not one of {known}. Pass --chat-template."
        )
    # Lines that start with %% are read now. Jinja's usual delimiters are left for the template itself.
    first_pass = jinja2.Environment("<%", "%>", "<<", ">>", "<#", "#>", "%%")
    return first_pass.from_string(
        files("headrace.text").joinpath("templates", "tekken.jinja").read_text()
    ).render(
        version=int(version[1:]),
        thinks="[THINK]" in _control_tokens(content),
        efforts=(content.get("model_settings_builder") or {}).get("reasoning_effort"),
    )


def _backend(content: dict[str, Any]) -> tokenizers.Tokenizer:
    config, control = content["config"], _control_tokens(content)
    size = config["default_vocab_size"]
    # The file may hold more tokens than the model has.
    ordinary = [
        byte_level_token(b64decode(each["token_bytes"])) for each in content["vocab"][: size - len(control)]
    ]
    vocabulary = {token: token_id for token_id, token in enumerate([*control, *ordinary])}
    if len(vocabulary) != size:
        raise ValueError(f"it has {len(vocabulary)} distinct tokens, and its default_vocab_size is {size}")
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, _merges(ordinary), ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(config["pattern"]), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(control)
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A", "<s> $A <s> $B", special_tokens=[("<s>", vocabulary["<s>"])]
    )
    return backend


def _control_tokens(content: dict[str, Any]) -> list[str]:
    named = [each["token_str"] for each in content.get("special_tokens") or ()] or [*_FIRST_CONTROL_TOKENS]
    reserved = range(len(named), content["config"]["default_num_special_tokens"])
    return [*named, *(f"<SPECIAL_{token_id}>" for token_id in reserved)]


def _merges(tokens: list[str]) -> list[tuple[str, str]]:
    """Any two tokens merge if they make a third, and the third's rank is the merge's."""
    known = set(tokens)
    return [
        (token[:cut], token[cut:])
        for token in tokens
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]
