"""Holds a sequence to a grammar."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.protocol.errors import StreamError

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Constraint:
    """Once the grammar is complete it allows only the end tokens."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    def allowed(self) -> NDArray[np.uint8]:
        """A bit for each token, the lowest first."""
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint8)

    def mask(self, logits: torch.Tensor) -> None:
        barred = np.unpackbits(~self.allowed(), count=len(logits), bitorder="little").view(np.bool_)
        logits.masked_fill_(torch.from_numpy(barred).to(logits.device), -torch.inf)

    def advance(self, token_id: int) -> StreamError | None:
        """An error where the grammar has met one of its limits, or a dead end."""
        if token_id >= 0 and not self._matcher.is_stopped():
            self._matcher.consume_token(token_id)
        if not self._matcher.is_error():
            return None
        cause = self._matcher.get_error().partition("\n")[0][:300]
        return StreamError(f"The grammar cannot go on: {cause}", code="grammar_failed")
