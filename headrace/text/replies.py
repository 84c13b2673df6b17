"""Splits a reply that arrives in pieces into its reasoning, its text and its tool calls."""

import re
from dataclasses import dataclass, field

from headrace.protocol.spec import ReplyFormat
from headrace.text import tool_calls

THINK, END_THINK = "<think>", "</think>"


@dataclass(slots=True)
class Piece:
    text: str = ""
    reasoning: str = ""
    calls: list[tool_calls.Call] = field(default_factory=list)


def marker_tokens(form: ReplyFormat) -> tuple[str, ...]:
    """What the parser must be shown, even where special tokens are skipped."""
    return (tool_calls.TOKENS if form.tools else ()) + (
        (THINK, END_THINK) if form.thinking != "never" else ()
    )


class ReplyParser:
    """The parts do not depend on how the reply was cut up. Calls come whole, at the reply's end."""

    def __init__(self, form: ReplyFormat) -> None:
        self._form, self._held = form, ""
        self._bare_calls = ('{"type":"function"', *(f'{{"name":"{name}"' for name in form.tools))  # Llama 3's
        self._read = {"never": self._opening, "optional": self._may_think, "open": self._thinking}[
            form.thinking
        ]
        self._skips_space = form.thinking == "open"

    def push(self, text: str, final: bool = False) -> Piece:
        piece = Piece()
        self._held += text
        while True:
            if self._skips_space:
                self._held = self._held.lstrip()
                self._skips_space = not self._held
            read = self._read
            read(piece, final)
            if self._read == read:
                return piece

    def _may_think(self, piece: Piece, final: bool) -> None:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held, self._read, self._skips_space = start.removeprefix(THINK), self._thinking, True
        elif final or not THINK.startswith(start):
            self._read = self._opening

    def _thinking(self, piece: Piece, final: bool) -> None:
        before, found = self._take_until((END_THINK,), final)
        piece.reasoning += before
        if found:
            self._held = self._held.partition(END_THINK)[2]
            self._read, self._skips_space = self._opening, True

    def _opening(self, piece: Piece, final: bool) -> None:
        start = re.sub(r"\s", "", self._held)
        if self._form.tools and start.startswith(self._bare_calls):
            self._read = self._calling
        elif final or not self._form.tools or not any(each.startswith(start) for each in self._bare_calls):
            self._read = self._answering

    def _answering(self, piece: Piece, final: bool) -> None:
        before, found = self._take_until(tool_calls.MARKERS if self._form.tools else (), final)
        piece.text += before
        if found:
            self._read = self._calling

    def _calling(self, piece: Piece, final: bool) -> None:
        if final:
            calls, rest = tool_calls.read_calls(self._held, self._form.tools)
            piece.calls += calls if self._form.parallel_tool_calls else calls[:1]
            piece.text += rest
            self._held = ""

    def _take_until(self, markers: tuple[str, ...], final: bool) -> tuple[str, bool]:
        """The text that cannot belong to a marker or to the space before one, and whether one follows."""
        held = self._held
        if found := [index for marker in markers if (index := held.find(marker)) >= 0]:
            before = held[: min(found)].rstrip()
            self._held = held[len(before) :]
            return before, True
        cut = len(held)
        if markers and not final:
            begun = (size for each in markers for size in range(1, len(each)) if held.endswith(each[:size]))
            cut = len(held[: cut - max(begun, default=0)].rstrip())
        self._held = held[cut:]
        return held[:cut], False
