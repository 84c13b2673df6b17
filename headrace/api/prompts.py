"""Turns a request's prompts or messages into token ids, and refuses those that do not fit."""

import base64
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, partial
from hashlib import blake2b

from headrace.models.images.files import open_image, stored_size
from headrace.models.images.interface import Grid, ImageModel
from headrace.protocol.cluster import ModelInfo
from headrace.protocol.errors import InvalidRequestError, PromptTooLongError
from headrace.protocol.messages import ImageUrl, Message, with_images
from headrace.protocol.requests import Request
from headrace.protocol.spec import PromptImage, ReplyFormat
from headrace.text.argument_types import argument_types
from headrace.text.chat import ChatPrompt
from headrace.text.loading import ModelText

MAX_TEXT_BYTES = 2 << 20
_MAX_BYTES_PER_TOKEN = 16  # of the context, where that allows more
_PLAIN_TEXT = ReplyFormat()


@dataclass(slots=True)
class Prompt:
    ids: list[int]
    images: list[PromptImage] = field(default_factory=list)
    reply: ReplyFormat = _PLAIN_TEXT
    stop: list[str] = field(default_factory=list)

    @property
    def thinking(self) -> str:
        return self.reply.thinking


class Prompts:
    def __init__(self, text: ModelText, max_prompt_ratio: float) -> None:
        self._tokenizer, self._template, self._image_model = text.tokenizer, text.template, text.images
        self._ratio = max_prompt_ratio

    def encode(self, request: Request, files: list[bytes], model: ModelInfo) -> Iterator[Prompt]:
        """`files` are the request's images."""
        if files and not request.truncate_prompt_tokens:
            self._check_image_sizes(request, files, model)
        source, images = request.source(), self._images(request, files)
        if isinstance(source[0], Message):
            chat = self._chat(request, model, may_overflow=bool(request.truncate_prompt_tokens))
            prompt = self._fitted(self._with_images(chat.ids, images), request, "messages", model)
            prompt.reply, prompt.stop = self._reply_format(request, chat), [self._template.end_text]
            yield prompt
            return
        for each in source:
            assert not isinstance(each, Message)
            if isinstance(each, str):
                self.check_text(each, "prompt", model, bool(request.truncate_prompt_tokens))
                each = self._tokenizer.encode(each, request.add_special_tokens is not False) if each else []
            yield self._fitted(self._with_images(each, images), request, "prompt", model)

    def count(self, request: Request, files: list[bytes], model: ModelInfo) -> int:
        """The tokens of a conversation, whether or not it fits."""
        chat = self._chat(request, model, may_overflow=True)
        return len(self._with_images(chat.ids, self._images(request, files)).ids)

    def raw(self, prompt: str | list[int], param: str, model: ModelInfo) -> list[int]:
        if not isinstance(prompt, str):
            return prompt
        self.check_text(prompt, param, model)
        return self._tokenizer.encode(prompt) if prompt else []

    def limit(self, model: ModelInfo) -> int:
        return _prompt_limit(model.max_model_len, self._ratio)[0]

    def check(self, ids: list[int], param: str, model: ModelInfo) -> None:
        if not ids:
            raise InvalidRequestError("The prompt is empty.", param)
        self._check_length(len(ids), str(len(ids)), param, model)
        check_ids(ids, param, model.vocab_size)

    def _images(self, request: Request, files: list[bytes]) -> list[PromptImage]:
        kind = self._image_model
        return [_describe(kind, *each) for each in zip(files, request.image_urls(), strict=True) if kind]

    def _check_image_sizes(self, request: Request, files: list[bytes], model: ModelInfo) -> None:
        """Refuses, before any is decoded, images whose own tokens do not fit."""
        kind = self._image_model
        assert kind
        count = sum(
            kind.num_tokens(kind.grid(*stored_size(file), url.detail == "low"))
            for file, url in zip(files, request.image_urls(), strict=True)
        )
        self._check_length(count, f"images of {count}", "images", model)

    def _chat(self, request: Request, model: ModelInfo, may_overflow: bool) -> ChatPrompt:
        messages = with_images(request.source(), request.images or [])
        if not may_overflow:
            self._check_characters(sum(message.num_characters for message in messages), "messages", model)
        tools = request.tools if request.tool_choice != "none" else None
        return self._template.prompt(
            [message.for_template() for message in messages],
            request.add_generation_prompt is not False,
            lambda text: self.check_text(text, "messages", model, may_overflow),
            request.add_special_tokens,
            tools=[tool.for_template() for tool in tools] if tools else None,
            variables=request.chat_template_kwargs,
            reasoning_effort=request.reasoning_effort,
            continue_final_message=request.continue_final_message,
        )

    def _reply_format(self, request: Request, chat: ChatPrompt) -> ReplyFormat:
        calls, reasoning = self._template.call_format, self._template.reasoning_format
        tools = request.offered_tools()
        if not (tools or reasoning):
            return _PLAIN_TEXT
        typed = [] if calls.arguments == "json" else tools
        return ReplyFormat(
            tools=[tool.name for tool in tools],
            parallel_tool_calls=request.parallel_tool_calls is not False,
            thinking=chat.thinking,
            call_format=calls.name,
            reasoning_format=reasoning.name if reasoning else "",
            argument_types={tool.name: argument_types(tool.parameters or {}) for tool in typed},
            continues=chat.continues,
            end_text=self._template.end_text,
        )

    def _fitted(self, prompt: Prompt, request: Request, param: str, model: ModelInfo) -> Prompt:
        """Cut to its last tokens if the request asks for that, and checked."""
        if num_kept := request.truncate_prompt_tokens:
            if num_kept == -1:
                limit = self.limit(model)
                room = model.max_model_len - (request.max_completion_tokens or request.max_tokens or 0)
                num_kept = min(limit, room) if room > 0 else limit
            prompt = _last_tokens(prompt, num_kept)
        self.check(prompt.ids, param, model)
        return prompt

    def check_text(self, text: str, param: str, model: ModelInfo, may_overflow: bool = False) -> None:
        if not may_overflow:
            self._check_characters(len(text), param, model)
        check_text_size(text, param, model.max_model_len)

    def _check_characters(self, count: int, param: str, model: ModelInfo) -> None:
        """Refuses what no tokenizing could bring under the limit."""
        if (fewest := count // self._tokenizer.max_token_chars) >= model.max_model_len:
            self._check_length(fewest, f"{count} characters, so at least {fewest}", param, model)

    def _check_length(self, count: int, told: str, param: str, model: ModelInfo) -> None:
        limit, reason = _prompt_limit(model.max_model_len, self._ratio)
        if count > limit:
            message = _too_long(model.max_model_len, f"The prompt has {told} tokens, and {reason}")
            raise PromptTooLongError(message, param, num_tokens=count, limit=limit)

    def _with_images(self, ids: list[int], images: list[PromptImage]) -> Prompt:
        """Each image token in the prompt grows into its image's placeholder."""
        if not images:
            return Prompt(ids)
        kind, tokenize = self._image_model, partial(self._tokenizer.encode, add_special_tokens=False)
        assert kind
        if kind.token_id not in ids:
            first = int(ids[:1] == [self._tokenizer.bos_id])
            ids = [*ids[:first], *kind.marker * len(images), *ids[first:]]
        if (count := ids.count(kind.token_id)) != len(images):
            name = self._tokenizer.id_to_token(kind.token_id)
            raise InvalidRequestError(
                f"The prompt has {count} {name} tokens for {len(images)} images.", "images"
            )
        prompt = Prompt([])
        for token_id in ids:
            if token_id != kind.token_id:
                prompt.ids.append(token_id)
                continue
            image, start = images[len(prompt.images)], len(prompt.ids)
            prompt.ids += kind.placeholder(Grid(image.rows, image.columns), tokenize)
            prompt.images.append(replace(image, start=start, end=len(prompt.ids)))
        return prompt


def _last_tokens(prompt: Prompt, count: int) -> Prompt:
    cut = max(len(prompt.ids) - count, 0)
    if any(image.start < cut < image.end for image in prompt.images):
        raise InvalidRequestError(
            "`truncate_prompt_tokens` would cut an image in two.", "truncate_prompt_tokens"
        )
    kept = [image for image in prompt.images if image.start >= cut]
    return Prompt(
        prompt.ids[cut:], [replace(each, start=each.start - cut, end=each.end - cut) for each in kept]
    )


def _too_long(context: int, cause: str) -> str:
    """LiteLLM knows the error by its first words, which are OpenAI's, and LangChain by its last."""
    return f"This model's maximum context length is {context} tokens. {cause}, so the prompt is too long."


@cache
def _prompt_limit(context: int, ratio: float) -> tuple[int, str]:
    """In tokens, and why."""
    if ratio and (share := int(Fraction(str(ratio)) * context)) < context - 1:
        return share, f"the limit is {share} (--max-prompt-ratio {ratio} of a context of {context})"
    return context - 1, f"a context of {context} leaves room for a reply only up to {context - 1}"


def _describe(kind: ImageModel, file: bytes, url: ImageUrl) -> PromptImage:
    grid = kind.grid(*open_image(file).size, url.detail == "low")
    digest = blake2b(f"{grid.rows}x{grid.columns} ".encode() + file, digest_size=16).hexdigest()
    return PromptImage(base64.b64encode(file).decode(), digest, *grid, start=0, end=0)


def check_text_size(text: str, param: str, context: int) -> None:
    """Before it is tokenized, which takes about 100 times its size in memory."""
    size, most = len(text.encode(errors="replace")), max(MAX_TEXT_BYTES, _MAX_BYTES_PER_TOKEN * context)
    if size > most:
        message = f"`{param}` makes a text of {size:,} bytes; the most that is tokenized is {most:,}"
        raise InvalidRequestError(_too_long(context, message), param, "context_length_exceeded")


def check_ids(ids: Collection[int], param: str, vocab_size: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        token_id = next(each for each in ids if not 0 <= each < vocab_size)
        message = f"`{param}` has the token id {token_id}; this model's are 0 to {vocab_size - 1}."
        raise InvalidRequestError(message, param)
