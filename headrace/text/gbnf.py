"""Reads a grammar in GBNF or Lark, around the flaws of llguidance's converter."""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

# Not its own test, which takes quadratic time on blank lines.
_LARK = re.compile(r"^[ \t]*(%llguidance\b|start[ \t]*:(?!:=))", re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")
_LEXEME = re.compile(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#.*|[\w-]+')


def to_lark(grammar: str) -> str:
    grammar = grammar.removeprefix("\ufeff").replace("\r\n", "\n")
    return grammar if _LARK.search(grammar) else gbnf_to_lark(_LEXEME.sub(_mended, grammar))


def _mended(lexeme: re.Match[str]) -> str:
    """The converter needs the name `start` for itself, and drops the leading zeros of escapes."""
    text = lexeme[0]
    return f"{text}-rule" if text.lower() == "start" else _ESCAPE.sub(_unescaped, text)


def _unescaped(escape: re.Match[str]) -> str:
    if not escape.lastindex:
        return escape[0]
    code = int(escape[escape.lastindex], 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code)
