"""What the replies of OpenAI's routes have in common, and those of its completions."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from headrace.api.openai_logprobs import Json, LogprobShapes, Tokens
from headrace.protocol.events import Event, Result
from headrace.protocol.requests import CompletionRequest, OpenAIRequest
from headrace.protocol.spec import StreamSpec
from headrace.text.tokenizer import Tokenizer

Asked = TypeVar("Asked", bound=OpenAIRequest)


class Shapes(ABC, Generic[Asked]):
    """For one request, whose streams are its choices. `results` are those streams so far."""

    _ID_PREFIX: str
    _OBJECT: str
    _CHUNK_OBJECT: str

    def __init__(self, request: Asked, model: str, specs: list[StreamSpec], tokenizer: Tokenizer) -> None:
        self._request, self._specs, self._tokenizer, self._n = request, specs, tokenizer, request.n or 1
        self._logprobs = LogprobShapes(tokenizer, bool(request.return_tokens_as_token_ids))
        self._scores: dict[int, list[Json | None]] = {}  # by prompt
        self._head: Json = {
            "id": f"{self._ID_PREFIX}-{specs[0].id}",
            "object": self._CHUNK_OBJECT if request.stream else self._OBJECT,
            "created": int(specs[0].created),
            "model": model,
        }
        if specs[0].weight_version:  # where SGLang has it
            self._head["metadata"] = {"weight_version": specs[0].weight_version}
        if request.stream_options and request.stream_options.include_usage:
            self._head["usage"] = None

    @abstractmethod
    def whole(self, results: list[Result]) -> Json: ...

    def openings(self, results: list[Result]) -> list[Json]:
        return []

    @abstractmethod
    def chunks(self, event: Event, result: Result) -> list[Json]:
        """`result` is the event's stream, with the event added."""

    def closings(self, results: list[Result]) -> list[Json]:
        return [self._with_usage([], results)] if "usage" in self._head else []

    @abstractmethod
    def _logprobs_of(self, index: int, tokens: Tokens) -> Json: ...

    def _chunk(self, choice: Json) -> Json:
        return {**self._head, "choices": [choice]}

    def _choice(self, index: int, tokens: Tokens, echoed: Tokens | None = None) -> Json:
        choice: Json = {"index": index, "logprobs": None, "finish_reason": None}
        if echoed or (tokens and "logprob" in tokens[0]):
            choice["logprobs"] = self._logprobs_of(index, (echoed or []) + tokens)
        if self._request.return_token_ids:
            choice["token_ids"] = [token["id"] for token in tokens]
        return choice

    def _ending(self, result: Result, natural: str = "stop") -> Json:
        return {
            "finish_reason": "length" if result.finish_reason in ("length", "timeout") else natural,
            "finish_detail": result.finish_reason,
            "stop_reason": result.stop_reason,
        }

    def _about_prompt(self, result: Result) -> Json:
        fields: Json = {}
        if self._request.return_token_ids:  # a tuple, since a reply's lists are encoded item by item
            fields["prompt_token_ids"] = tuple(self._specs[result.index].prompt_ids)
        if (count := self._request.prompt_logprobs) is not None:
            prompt = result.index // self._n
            if result.prompt_logprobs and prompt not in self._scores:
                self._scores[prompt] = self._logprobs.of_prompt(result.prompt_logprobs, count)
            fields["prompt_logprobs"] = self._scores.get(prompt)
        return fields

    def _with_usage(self, choices: list[Json], results: list[Result]) -> Json:
        """A prompt counts once, however many streams share it."""
        groups = [results[first : first + self._n] for first in range(0, len(results), self._n)]
        prompt = sum(group[0].usage.prompt_tokens for group in groups)
        cached = sum(min(result.usage.cached_tokens for result in group) for group in groups)
        completion = sum(result.usage.completion_tokens for result in results)
        reasoning = sum(result.usage.reasoning_tokens for result in results)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
        return {**self._head, "choices": choices, "usage": usage}


class CompletionShapes(Shapes[CompletionRequest]):
    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, request: CompletionRequest, model: str, specs: list[StreamSpec], tokenizer: Tokenizer
    ) -> None:
        super().__init__(request, model, specs, tokenizer)
        opens_with_prompt = request.reads_prompt or request.return_token_ids
        self._unopened = set(range(len(specs) if opens_with_prompt else 0))

    def whole(self, results: list[Result]) -> Json:
        choices = [self._next(each, each.text, each.tokens) | self._ending(each) for each in results]
        return self._with_usage(choices, results)

    def chunks(self, event: Event, result: Result) -> list[Json]:
        is_end, chunks = event["type"] == "end", []
        if "tokens" in event or (is_end and (event.get("text") or result.index in self._unopened)):
            chunks.append(self._chunk(self._next(result, event.get("text", ""), event.get("tokens", []))))
        if is_end:
            chunks.append(self._chunk(self._next(result, "", []) | self._ending(result)))
        return chunks

    def _next(self, result: Result, text: str, tokens: Tokens) -> Json:
        """A choice's next piece. Its first has all that is said of the prompt."""
        if result.index not in self._unopened:
            return self._choice(result.index, tokens) | {"text": text}
        self._unopened.remove(result.index)
        prompt, scored = self._echo(result) if self._request.echo else ("", [])
        return (
            self._choice(result.index, tokens, scored) | {"text": prompt + text} | self._about_prompt(result)
        )

    def _echo(self, result: Result) -> tuple[str, Tokens]:
        """The prompt's text and scored tokens."""
        request, ids = self._request, self._specs[result.index].prompt_ids
        prompt = request.source()[result.index // self._n]
        if not isinstance(prompt, str) or request.truncate_prompt_tokens:
            read = self._tokenizer.decode(ids, skip_special_tokens=False)
            prompt = prompt if isinstance(prompt, str) and read.endswith(prompt) else read
        if request.logprobs is None:
            return prompt, []
        first: Json = {"id": ids[0], "logprob": None, "top_logprobs": None}
        return prompt, [
            each | {"top_logprobs": each["top_logprobs"][: request.logprobs]} if each else first
            for each in result.prompt_logprobs or ()
        ]

    def _logprobs_of(self, index: int, tokens: Tokens) -> Json:
        return self._logprobs.of_text(index, tokens)
