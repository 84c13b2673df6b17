"""From a tokenizer's files to the backend that transformers would build of them.

transformers takes seconds to import, and brings torch. So it is asked only where the answer may differ from
tokenizer.json: a class such as BertTokenizer keeps that file's vocabulary, and sets up its steps anew.
"""

import json
import logging
from pathlib import Path
from typing import Any

import tokenizers

from headrace.models.auto_tokenizer import load_auto_tokenizer
from headrace.models.files import read_json
from headrace.protocol.errors import StartupError
from headrace.text.added_tokens import add_listed_tokens
from headrace.text.tekken import find_tekken, read_tekken

logger = logging.getLogger(__name__)

_PLAIN_CLASSES = ("PreTrainedTokenizer", "PreTrainedTokenizerFast", "TokenizersBackend")


def load_backend(path: Path) -> tokenizers.Tokenizer:
    """Of a folder, a tokenizer.json or a tekken.json. Stored truncation and padding are turned off."""
    if path.is_file():
        backend = read_tekken(path) if find_tekken(path) else _read(path)
    elif (path / "tokenizer.json").exists():
        backend = _read(path / "tokenizer.json")
        if _class_may_change_steps(backend, path):
            _take_steps_of_class(backend, path)
        add_listed_tokens(backend, path)
    else:
        backend = _convert(path)
    backend.no_truncation()
    backend.no_padding()
    return backend


def _read(file: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the only type that the library raises
        raise StartupError(f"{file} is not a valid tokenizer: {' '.join(str(error).split())[:300]}") from None


def _convert(folder: Path) -> tokenizers.Tokenizer:
    if [*folder.glob("*.model"), *folder.glob("vocab.*")]:
        return _built_by_transformers(folder)
    if tekken := find_tekken(folder):
        return read_tekken(tekken)
    raise StartupError(f"{folder} has no tokenizer.json, tekken.json, SentencePiece model or vocabulary.")


def _built_by_transformers(folder: Path) -> tokenizers.Tokenizer:
    tokenizer = load_auto_tokenizer(folder)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise StartupError(f"The {type(tokenizer).__name__} in {folder} cannot be made a tokenizer.json.")
    backend: tokenizers.Tokenizer = tokenizer.backend_tokenizer
    return backend


def _class_may_change_steps(backend: tokenizers.Tokenizer, folder: Path) -> bool:
    config = read_json(folder / "tokenizer_config.json")
    kind = config.get("tokenizer_class") or read_json(folder / "config.json").get("model_type")
    if not kind or kind in _PLAIN_CLASSES:
        return False
    steps = _steps(backend.normalizer) | _steps(backend.pre_tokenizer)
    if "Lowercase" in steps:  # sentence-transformers saves its own step, which a class drops
        return True
    if bert := steps.get("BertNormalizer"):
        stated = {
            "lowercase": config.get("do_lower_case", True),
            "strip_accents": config.get("strip_accents"),
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
        }
        return backend.post_processor is None or any(bert[name] != value for name, value in stated.items())
    if byte_level := steps.get("ByteLevel"):
        return bool(byte_level["add_prefix_space"] != bool(config.get("add_prefix_space")))
    # SentencePiece's opening space, on which the classes and the older files often disagree.
    return "Metaspace" in steps or "Prepend" in steps


def _steps(part: Any) -> dict[str, Any]:
    """Those of a normalizer or a pre-tokenizer, by their type."""
    whole = json.loads(part.__getstate__()) if part else {}
    steps = whole.get("normalizers") or whole.get("pretokenizers") or [whole]
    return {step.get("type"): step for step in steps}


def _take_steps_of_class(backend: tokenizers.Tokenizer, folder: Path) -> None:
    try:
        built = _built_by_transformers(folder)
    except StartupError as error:
        logger.warning("Using tokenizer.json as it is. %s", error.message)
        return
    if type(built.model) is type(backend.model):
        backend.normalizer, backend.pre_tokenizer = built.normalizer, built.pre_tokenizer
        backend.post_processor, backend.decoder = built.post_processor, built.decoder
