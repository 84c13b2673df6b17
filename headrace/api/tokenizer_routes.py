"""The tokenizer and the chat template, over HTTP. Each takes one input or a batch, and answers in kind."""

import asyncio
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from headrace.api.gateway import Gateway
from headrace.api.prompts import check_ids
from headrace.api.wire import read_body
from headrace.protocol.errors import InvalidRequestError
from headrace.protocol.messages import image_urls
from headrace.protocol.queries import DetokenizeRequest, TemplateOptions, TemplateRequest, TokenizeRequest

Json = dict[str, Any]


def tokenizer_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter()
    tokenizer, template = gateway.tokenizer, gateway.admission.text.template

    def names(ids: list[int]) -> list[str | None]:
        return list(map(tokenizer.id_to_token, ids))

    def tokenize(request: TokenizeRequest) -> Json:
        def describe(ids: list[int]) -> Json:
            return {"count": len(ids), "tokens": ids} | (
                {"token_strs": names(ids)} if request.return_token_strs else {}
            )

        def of_messages(messages: Any) -> Json:
            if image_urls(messages):
                raise InvalidRequestError("/tokenize does not count the tokens of images.", "messages")
            return describe(_applied(template.encode, messages, request))

        if request.token_strs is not None:
            return {"tokens": list(map(tokenizer.token_to_id, request.token_strs))}
        if request.messages is not None:
            return _each(of_messages, request.messages, isinstance(request.messages[0], list))
        special = request.add_special_tokens is not False
        return _each(
            lambda text: describe(tokenizer.encode(text, special)),
            request.prompt,
            isinstance(request.prompt, list),
        )

    def detokenize(request: DetokenizeRequest, vocab_size: int) -> Json:
        def describe(ids: list[int]) -> Json:
            check_ids(ids, "tokens", vocab_size)
            text = tokenizer.decode(ids, bool(request.skip_special_tokens))
            return {"prompt": text} | ({"token_strs": names(ids)} if request.return_token_strs else {})

        return _each(describe, request.tokens, any(isinstance(each, list) for each in request.tokens[:1]))

    @routes.post("/tokenize")
    async def tokenize_route(http: Request) -> Response:
        request, _ = await read_body(http, TokenizeRequest)
        context = {"max_model_len": (await gateway.model()).max_model_len}
        return await _in_thread(lambda: tokenize(request) | context)

    @routes.post("/detokenize")
    async def detokenize_route(http: Request) -> Response:
        request, _ = await read_body(http, DetokenizeRequest)
        vocab_size = max((await gateway.model()).vocab_size, tokenizer.num_ids)
        return await _in_thread(lambda: detokenize(request, vocab_size))

    @routes.post("/apply-template")
    async def apply_template(http: Request) -> Response:
        request, _ = await read_body(http, TemplateRequest)

        def render(messages: Any) -> Json:
            return {"prompt": _applied(template.render, messages, request)}

        return await _in_thread(
            lambda: _each(render, request.messages, isinstance(request.messages[0], list))
        )

    @routes.get("/tokenizer_info")
    async def tokenizer_info() -> Json:
        return tokenizer.named_tokens | {
            "vocab_size": tokenizer.num_ids,
            "special_tokens": tokenizer.special_tokens,
            "end_token_ids": gateway.admission.text.end_token_ids,
            "chat_template": template.jinja,
        }

    return routes


def _applied(apply: Callable[..., Any], messages: Any, options: TemplateOptions) -> Any:
    return apply(
        [message.for_template() for message in messages],
        options.add_generation_prompt is not False,
        tools=[tool.for_template() for tool in options.tools or ()],
        variables=options.chat_template_kwargs,
    )


def _each(answer: Callable[[Any], Json], given: Any, is_batch: bool) -> Json:
    """For a batch, each field is a list."""
    if not is_batch:
        return answer(given)
    answers = list(map(answer, given))
    return {name: [each[name] for each in answers] for name in answers[0]}


async def _in_thread(answer: Callable[[], Json]) -> Response:
    return await asyncio.to_thread(lambda: JSONResponse(answer()))
