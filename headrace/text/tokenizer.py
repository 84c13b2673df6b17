"""A model's tokenizer, with what its config files say about special tokens."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers

from headrace.models.files import fetch_tokenizer, read_json
from headrace.protocol.errors import InvalidRequestError, StartupError
from headrace.text.added_tokens import TOKEN_NAMES, content_of, read_tokenizer_config
from headrace.text.spelling import Spelling
from headrace.text.tekken import NAMED_TOKENS, find_tekken
from headrace.text.tokenizer_files import load_backend


class Tokenizer:
    """From a Hub id, a folder, a tokenizer.json or a tekken.json. Safe to share between threads.

    `model` is the folder whose configs list the end tokens, if that is not the tokenizer's own. A lone
    tokenizer.json gets the names of its special tokens from there too.
    """

    def __init__(self, source: str | Path, model: Path | None = None) -> None:
        path = fetch_tokenizer(str(source))
        folder = self.folder = path.parent if path.is_file() else path
        self.backend = load_backend(path)
        self.tekken = find_tekken(path)  # which also tells the chat format
        config = read_tokenizer_config(folder) or read_tokenizer_config(model or folder)
        config = NAMED_TOKENS | config if self.tekken else config
        vocabulary: dict[str, int] = self.backend.get_vocab()
        if not vocabulary:
            raise StartupError(f"The tokenizer in {path} has no tokens.")
        self.max_token_chars: int = max(map(len, vocabulary))
        self.num_ids = max(vocabulary.values()) + 1

        self.named_tokens = {name: text for name in TOKEN_NAMES if (text := content_of(config.get(name)))}
        named_ids = {name: vocabulary[text] for name, text in self.named_tokens.items() if text in vocabulary}
        self.special_ids = _mark_special(self.backend, set(named_ids.values()))
        self.end_token_ids = _end_token_ids(model or folder, named_ids.get("eos_token"))
        self.bos_id = _wanted_bos(self.backend)

        self._spelling = Spelling(self.backend)
        self._bytes: dict[int, bytes] = {}  # filled on use, since a gateway never decodes most tokens

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt's ids. Control tokens in the text are parsed."""
        ids = encode_with(self.backend, text, add_special_tokens)
        return self.with_bos(ids) if add_special_tokens else ids

    def encode_batch(self, texts: Iterable[str], add_special_tokens: bool = True) -> list[list[int]]:
        return [self.encode(text, add_special_tokens) for text in texts]

    def with_bos(self, ids: list[int]) -> list[int]:
        """The ids after exactly one BOS, if the model wants one."""
        if self.bos_id is None:
            return ids
        start = next((index for index, token_id in enumerate(ids) if token_id != self.bos_id), len(ids))
        return [self.bos_id, *ids[start:]]

    def decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        """Built from `token_bytes`, as a stream is, so the two agree even on bytes that are not UTF-8."""
        skipped = self.special_ids if skip_special_tokens else frozenset()
        shown = [token_id for token_id in ids if token_id not in skipped and self.token_bytes(token_id)]
        if not shown:
            return ""
        return b"".join([self.opening_bytes(shown[0]), *map(self.token_bytes, shown[1:])]).decode(
            errors="replace"
        )

    def decode_batch(self, batch: Iterable[list[int]], skip_special_tokens: bool = True) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in batch]

    def id_to_token(self, token_id: int) -> str | None:
        """As the vocabulary writes it. None for an id that it lacks."""
        token: str | None = self.backend.id_to_token(token_id) if 0 <= token_id < self.num_ids else None
        return token

    def token_to_id(self, token: str) -> int | None:
        token_id: int | None = self.backend.token_to_id(token)
        return token_id

    @property
    def special_tokens(self) -> dict[str, int]:
        return {str(self.id_to_token(token_id)): token_id for token_id in sorted(self.special_ids)}

    def leading_token(self, text: str) -> int | None:
        """The added token, special or not, that the text begins with."""
        added = self.backend.get_added_tokens_decoder().items()
        found = [(len(each.content), token_id) for token_id, each in added if text.startswith(each.content)]
        return int(max(found)[1]) if found else None

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. Empty for an id that the tokenizer lacks."""
        spelled = self._bytes.get(token_id)
        if spelled is None:
            spelled = self._spell(token_id, first=False)
            if spelled:
                self._bytes[token_id] = spelled
        return spelled

    def opening_bytes(self, token_id: int) -> bytes:
        """What the token adds at the start of a text."""
        return self._spell(token_id, first=True)

    def _spell(self, token_id: int, first: bool) -> bytes:
        token = self.id_to_token(token_id)
        return self._spelling.spell(token, first) if token else b""


def encode_with(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"The text is not valid Unicode: it holds the lone surrogate U+{ord(text[error.start]):04X}."
        ) from None
    # A batch of one, because the batch call releases the GIL and computes no offsets.
    ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids


def _mark_special(backend: tokenizers.Tokenizer, named_ids: set[int]) -> frozenset[int]:
    """A token that the config names is special, even where tokenizer.json does not say so."""
    added = backend.get_added_tokens_decoder()
    special_ids = {token_id for token_id, token in added.items() if token.special}
    if unlisted := sorted(named_ids - added.keys()):
        backend.add_special_tokens([backend.id_to_token(token_id) for token_id in unlisted])
    return frozenset(special_ids | named_ids)


def _end_token_ids(folder: Path, eos_id: int | None) -> list[int]:
    generation, model = folder / "generation_config.json", folder / "config.json"
    config = read_json(model)
    text_config = config.get("text_config") or config
    ids = _stated_end_ids(read_json(generation), generation) + _stated_end_ids(config, model)
    ids = ids or _stated_end_ids(text_config, model)
    size = text_config.get("vocab_size")
    if eos_id is not None and not (isinstance(size, int) and eos_id >= size):  # the model may lack that token
        ids.append(eos_id)
    return list(dict.fromkeys(ids))


def _stated_end_ids(config: dict[str, Any], file: Path) -> list[int]:
    value = config.get("eos_token_id")
    listed = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token_id) is int for token_id in listed):
        raise StartupError(f"eos_token_id in {file} must be a token id or a list of them, not {value!r}.")
    return [token_id for token_id in listed if token_id >= 0]  # some configs write "none" as -1


def _wanted_bos(backend: tokenizers.Tokenizer) -> int | None:
    """The token that opens a prompt. Beside a tokenizer.json, transformers ignores `add_bos_token`."""
    probe = backend.encode("a")
    return int(probe.ids[0]) if probe.special_tokens_mask[:2] == [1, 0] else None
