"""The bytes that a token stands for, which `tokenizers` gives only once they have been made a string."""

import json
import re
from typing import Any

import tokenizers

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a printable byte as itself, and the others, in order, as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_CHAR_OF_BYTE = {byte: char for char, byte in _BYTE_OF_CHAR.items()}


def byte_level_token(spelled: bytes) -> str:
    return spelled.decode("latin-1").translate(_CHAR_OF_BYTE)


class Spelling:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._decoder = backend.decoder
        steps = _step_names(json.loads(self._decoder.__getstate__())) if self._decoder else set()
        self._is_byte_level = "ByteLevel" in steps
        self._has_byte_tokens = "ByteFallback" in steps
        self._added = {token.content for token in backend.get_added_tokens_decoder().values()}

    def spell(self, token: str, first: bool) -> bytes:
        """`first`: the token opens a text, where SentencePiece drops the space that it added."""
        if self._is_byte_level:
            if token in self._added or not all(char in _BYTE_OF_CHAR for char in token):
                return token.encode()
            return bytes(_BYTE_OF_CHAR[char] for char in token)
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(token)):
            byte = bytes.fromhex(match[1])
            if not byte.isascii():
                return byte
        # What is left is whole characters, so the decoder itself can say what they add after a word.
        return (self._decode([token]) if first else self._decode(["a", token])[1:]).encode()

    def _decode(self, tokens: list[str]) -> str:
        return str(self._decoder.decode(tokens)) if self._decoder else " ".join(tokens)


def _step_names(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_step_names, decoder.get("decoders", [])))
