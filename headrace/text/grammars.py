"""Compiles grammars for one tokenizer, with llguidance."""

from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from headrace.protocol.errors import InvalidRequestError
from headrace.text.tokenizer import Tokenizer

_LIMITS = LLParserLimits(verbose_errors=False)


class Grammars:
    """Safe to share between threads. Compiling releases the GIL; making one of these does not."""

    def __init__(self, tokenizer: Tokenizer, end_token_ids: list[int], vocab_size: int = 0) -> None:
        self._vocabulary: LLTokenizer | str
        size = max(vocab_size, tokenizer.num_ids, *(each + 1 for each in end_token_ids))
        try:
            self._vocabulary = LLTokenizer(tokenizer.backend.to_str(), size, end_token_ids or None)
        except ValueError as error:  # the model still serves every other request
            self._vocabulary = f"This model's tokenizer does not support constrained output: {error}"
        self._compile = lru_cache(maxsize=32)(self._compile_anew)

    def matcher(self, grammar: str, param: str | None = None) -> LLMatcher:
        """A new one, at the grammar's start. `param` is the field to blame."""
        matcher = self._compile(grammar)
        if matcher.is_error():
            cause = " ".join(matcher.get_error().split())[:500]
            raise InvalidRequestError(f"`{param or 'grammar'}` cannot be compiled: {cause}", param)
        return matcher.deep_copy()

    def _compile_anew(self, grammar: str) -> LLMatcher:
        if isinstance(self._vocabulary, str):
            raise InvalidRequestError(self._vocabulary)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # shows a grammar that nothing can satisfy
        return matcher
