"""Streams' text and tokens in the shapes of OpenAI's completions and chat completions."""

from dataclasses import dataclass, field
from typing import Any

from headrace.protocol.events import Result
from headrace.protocol.spec import StreamSpec
from headrace.text.tokenizer import Tokenizer

Json = dict[str, Any]
Tokens = list[dict[str, Any]]


@dataclass(slots=True)
class Shapes:
    """For one request, whose streams are its choices."""

    is_chat: bool
    model: str
    specs: list[StreamSpec]
    tokenizer: Tokenizer
    _offsets: dict[int, int] = field(default_factory=dict)  # per choice, the characters of its tokens so far

    def whole(self, results: list[Result], n: int) -> Json:
        choices = []
        for result in results:
            choice = self._choice(result.index, result.tokens, result.finish_reason)
            if self.is_chat:
                choice["message"] = {"role": "assistant", "content": result.text, "refusal": None}
            else:
                choice["text"] = result.text
            choices.append(choice)
        return self._envelope("chat.completion", choices) | {"usage": self._usage(results, n)}

    def opening(self, index: int) -> Json:
        choice = self._choice(index, [], None) | {"delta": {"role": "assistant", "content": ""}}
        return self._envelope("chat.completion.chunk", [choice])

    def chunk(self, index: int, text: str, tokens: Tokens, reason: str | None = None) -> Json:
        content = {"delta": {} if reason else {"content": text}} if self.is_chat else {"text": text}
        return self._envelope("chat.completion.chunk", [self._choice(index, tokens, reason) | content])

    def usage_chunk(self, results: list[Result], n: int) -> Json:
        return self._envelope("chat.completion.chunk", []) | {"usage": self._usage(results, n)}

    def _envelope(self, chat_object: str, choices: list[Json]) -> Json:
        first = self.specs[0]
        return {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{first.id}",
            "object": chat_object if self.is_chat else "text_completion",
            "created": int(first.created),
            "model": self.model,
            "choices": choices,
        }

    def _choice(self, index: int, tokens: Tokens, reason: str | None) -> Json:
        choice: Json = {"index": index, "logprobs": None, "finish_reason": None}
        if tokens and "logprob" in tokens[0]:
            choice["logprobs"] = (
                self._chat_logprobs(tokens) if self.is_chat else self._text_logprobs(index, tokens)
            )
        if reason:
            choice["finish_reason"] = "length" if reason in ("length", "timeout") else "stop"
            choice["finish_detail"] = reason
        return choice

    @staticmethod
    def _usage(results: list[Result], n: int) -> Json:
        """A prompt counts once, however many streams share it."""
        groups = [results[first : first + n] for first in range(0, len(results), n)]
        prompt = sum(group[0].usage.prompt_tokens for group in groups)
        cached = sum(min(result.usage.cached_tokens for result in group) for group in groups)
        completion = sum(result.usage.completion_tokens for result in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _chat_logprobs(self, tokens: Tokens) -> Json:
        def entry(token: Json) -> Json:
            raw = self.tokenizer.token_bytes(token["id"])
            return {"token": self._name(token), "logprob": token["logprob"], "bytes": list(raw)}

        return {
            "content": [
                entry(each) | {"top_logprobs": list(map(entry, each["top_logprobs"]))} for each in tokens
            ]
        }

    def _text_logprobs(self, index: int, tokens: Tokens) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets.get(index, 0))
            raw = self.tokenizer.token_bytes(token["id"])
            self._offsets[index] = offsets[-1] + sum(byte & 0xC0 != 0x80 for byte in raw)  # characters begun
        return {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": [
                {self._name(each): each["logprob"] for each in (*token["top_logprobs"], token)}
                for token in tokens
            ],
            "text_offset": offsets,
        }

    def _name(self, token: Json) -> str:
        return self.tokenizer.token_bytes(token["id"]).decode(errors="backslashreplace")
