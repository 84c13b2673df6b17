"""The tokenizer and the chat template, over HTTP. Each takes one input or a batch, and answers in kind."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from headrace.api.bodies import read_body
from headrace.api.catalog import Catalog, Encoder
from headrace.api.gateway import Gateway
from headrace.api.models import Model
from headrace.api.offload import offload
from headrace.api.prompts import check_ids, check_text_size
from headrace.api.uploads import MAX_BODY_BYTES
from headrace.protocol.errors import InvalidRequestError, TooLargeError
from headrace.protocol.messages import image_urls
from headrace.protocol.queries import DetokenizeRequest, TemplateOptions, TemplateRequest, TokenizeRequest
from headrace.text.chat import ChatTemplate
from headrace.text.loading import ModelText
from headrace.text.tokenizer import Tokenizer

Json = dict[str, Any]
MAX_ENCODED_TOKENS = 2**21
MAX_DECODED_BYTES = 16 << 20


def tokenizer_routes(gateway: Gateway, catalog: Catalog) -> APIRouter:
    routes = APIRouter()

    @routes.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        request, size = await read_body(http, TokenizeRequest)
        found = await catalog.find(request.model)
        template = _text_of(found).template if request.messages else None
        size += _repeated_size(request, request.messages)
        context = await catalog.context(found)
        answer = partial(_tokenize, request, _tokenizer_of(found), template, context)
        return await _respond(size, lambda: answer() | {"max_model_len": context})

    @routes.post("/detokenize")
    async def detokenize(http: Request) -> Response:
        request, size = await read_body(http, DetokenizeRequest)
        tokenizer = _tokenizer_of(found := await catalog.find(request.model))
        num_ids = tokenizer.num_ids
        if isinstance(found, Model):  # a model that generates may give an id of its padding
            num_ids = max(num_ids, (await gateway.models.info(found)).vocab_size)
        return await _respond(size, lambda: _detokenize(request, tokenizer, num_ids))

    @routes.post("/apply-template")
    async def apply_template(http: Request) -> Response:
        request, size = await read_body(http, TemplateRequest)
        text = _text_of(await catalog.find(request.model))
        size += _repeated_size(request, request.messages)

        def render(messages: Any) -> Json:
            return {"prompt": _applied(text.template.render, messages, request)}

        return await _respond(
            size, lambda: _each(render, request.messages, isinstance(request.messages[0], list))
        )

    @routes.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> Json:
        text = (await gateway.models.find(model)).model.admission.text
        return text.tokenizer.named_tokens | {
            "vocab_size": text.tokenizer.num_ids,
            "special_tokens": text.tokenizer.special_tokens,
            "end_token_ids": text.end_token_ids,
            "chat_template": text.template.jinja,
        }

    return routes


def _text_of(found: Encoder | Model) -> ModelText:
    if not isinstance(found, Model):
        raise InvalidRequestError(f"`model` is {found.name!r}, which reads no `messages`.", "model")
    return found.admission.text


def _tokenizer_of(found: Encoder | Model) -> Tokenizer:
    return found.admission.text.tokenizer if isinstance(found, Model) else found.tokenizer


def _tokenize(
    request: TokenizeRequest, tokenizer: Tokenizer, template: ChatTemplate | None, context: int
) -> Json:
    num_tokens = 0

    def describe(ids: list[int]) -> Json:
        nonlocal num_tokens
        if (num_tokens := num_tokens + len(ids)) > MAX_ENCODED_TOKENS:
            raise TooLargeError(f"The texts have over {MAX_ENCODED_TOKENS:,} tokens in all.")
        return {"count": len(ids), "tokens": ids} | (
            _names(tokenizer, ids) if request.return_token_strs else {}
        )

    def of_messages(messages: Any) -> Json:
        if image_urls(messages):
            raise InvalidRequestError("/tokenize does not count the tokens of images.", "messages")
        assert template
        check = partial(check_text_size, param="messages", context=context)
        encode = partial(template.encode, check=check, add_special_tokens=request.add_special_tokens)
        return describe(_applied(encode, messages, request))

    def of_text(text: str) -> Json:
        check_text_size(text, "prompt", context)
        return describe(tokenizer.encode(text, request.add_special_tokens is not False))

    if request.token_strs is not None:
        return {"tokens": list(map(tokenizer.token_to_id, request.token_strs))}
    if request.messages is not None:
        return _each(of_messages, request.messages, isinstance(request.messages[0], list))
    return _each(of_text, request.prompt, isinstance(request.prompt, list))


def _detokenize(request: DetokenizeRequest, tokenizer: Tokenizer, num_ids: int) -> Json:
    num_bytes = 0

    def describe(ids: list[int]) -> Json:
        nonlocal num_bytes
        check_ids(ids, "tokens", num_ids)
        num_bytes += sum(map(len, map(tokenizer.token_bytes, ids)))
        if num_bytes > MAX_DECODED_BYTES:
            raise TooLargeError(f"`tokens` spell over {MAX_DECODED_BYTES >> 20} MiB of text.", "tokens")
        text = tokenizer.decode(ids, bool(request.skip_special_tokens))
        return {"prompt": text} | (_names(tokenizer, ids) if request.return_token_strs else {})

    return _each(describe, request.tokens, any(isinstance(each, list) for each in request.tokens[:1]))


def _names(tokenizer: Tokenizer, ids: list[int]) -> Json:
    return {"token_strs": list(map(tokenizer.id_to_token, ids))}


def _applied(apply: Callable[..., Any], messages: Any, options: TemplateOptions) -> Any:
    return apply(
        [message.for_template() for message in messages],
        options.add_generation_prompt is not False,
        tools=[tool.for_template() for tool in options.tools or ()],
        variables=options.chat_template_kwargs,
        reasoning_effort=options.reasoning_effort,
        continue_final_message=options.continue_final_message,
    )


def _each(answer: Callable[[Any], Json], given: Any, is_batch: bool) -> Json:
    """For a batch, each field is a list."""
    if not is_batch:
        return answer(given)
    answers = list(map(answer, given))
    return {name: [each[name] for each in answers] for name in answers[0]}


def _repeated_size(options: TemplateOptions, messages: list[Any] | None) -> int:
    """Of the fields that go into each conversation of a batch."""
    if not (messages and isinstance(messages[0], list)):
        return 0
    size = len(messages) * len(options.model_dump_json(include={"tools", "chat_template_kwargs"}))
    if size > MAX_BODY_BYTES:
        message = "`tools` and `chat_template_kwargs`, times the conversations, are over"
        raise TooLargeError(f"{message} {MAX_BODY_BYTES >> 20} MiB.", "messages")
    return size


async def _respond(size: int, answer: Callable[[], Json]) -> Response:
    return await offload(size, lambda: JSONResponse(answer()))
