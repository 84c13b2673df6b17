"""Validates a request and turns it into a `StreamSpec` for each prompt and choice.

All checks of a request happen here, so that the router and the replicas can trust a spec.
"""

import secrets
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from headrace.api.compiler import Compiler
from headrace.api.constraints import GrammarRequest, grammar_request
from headrace.api.media import load_images
from headrace.api.offload import INLINE_BYTES, offload
from headrace.api.prompts import Prompts, check_ids
from headrace.api.tenants import new_stream_id, scoped, tenant
from headrace.models.files import read_json
from headrace.protocol.cluster import ModelInfo
from headrace.protocol.errors import InvalidRequestError, StartupError
from headrace.protocol.fields import MAX_STREAMS, explain
from headrace.protocol.options import Options
from headrace.protocol.queries import EmbeddingRequest
from headrace.protocol.requests import OpenAIRequest, Request
from headrace.protocol.spec import SamplingParams, StreamOptions, StreamSpec
from headrace.settings import Settings
from headrace.text.loading import load_text

_FROM_GENERATION_CONFIG = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_OPTIONS = frozenset(Options.model_fields)
_OPENAI_DEFAULTS: dict[str, Any] = {"stream_partial_tokens": True, "include_timing": False}
Part = TypeVar("Part", SamplingParams, StreamOptions)


def _given_options(options: Options) -> dict[str, Any]:
    """The options that were set explicitly, and not to null."""
    names = options.model_fields_set & _OPTIONS
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _from_values(kind: type[Part], values: dict[str, Any]) -> Part:
    return kind(**{name: values[name] for name in kind.__slots__ if name in values})


def routing_fields(request: Request | EmbeddingRequest) -> dict[str, Any]:
    """The fields of a stream that decide where and when it runs."""
    key = request.context_key or request.prompt_cache_key
    return {
        "context_key": scoped(key) if key else "",
        "cache_salt": scoped(request.cache_salt or ""),
        "priority": request.priority or 0,
        "tenant": tenant.get(),
    }


def _model_defaults(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "generation_config.json")
    values = {name: config.get(name) for name in _FROM_GENERATION_CONFIG}
    if config.get("do_sample") is False:
        values["temperature"] = 0
    try:
        return _given_options(Options.model_validate(values | {"max_tokens": config.get("max_new_tokens")}))
    except ValidationError as error:
        raise StartupError(
            f"In the model's generation_config.json, {explain(error, 'the content')[0]}"
        ) from None


class Admission:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self.text = load_text(
            folder,
            settings.model_name,
            settings.tokenizer,
            settings.chat_template,
            settings.tool_call_parser,
            settings.reasoning_parser,
        )
        self.folder = folder
        self.prompts = Prompts(self.text, settings.max_prompt_ratio)
        self.compiler = Compiler(self.text)
        self._settings = settings
        self._defaults: dict[str, Any] = _model_defaults(folder)
        if settings.mtp:
            self._defaults["speculative"] = True
        self._defaults |= _given_options(settings.override_generation_config)

    async def admit(self, request: Request, size: int, model: ModelInfo) -> list[StreamSpec]:
        """Returns the request's streams. `size` is its body's bytes: a large one is prepared in a thread."""
        images, size = await self._load_images(request, size)
        specs, grammar_source = await offload(size, self._make_specs, request, images, model)
        if grammar_source:
            grammar = await self.compiler.grammar(grammar_source)
            specs = [replace(spec, grammar=grammar) for spec in specs]
        return specs

    async def count_tokens(self, request: Request, size: int, model: ModelInfo) -> int:
        """Counts the prompt tokens of the request's one conversation, images included."""
        images, size = await self._load_images(request, size)
        return await offload(size, self.prompts.count, request, images, model)

    async def _load_images(self, request: Request, size: int) -> tuple[list[bytes], int]:
        """Returns the request's images, and a size for `offload` that sends any with images to a thread."""
        if not (urls := self._check_before_fetching(request)):
            return [], size
        images = await load_images(urls, self._settings.allowed_media_domains, request.num_streams)
        return images, max(size, sum(map(len, images)), INLINE_BYTES + 1)

    def _check_before_fetching(self, request: Request) -> list[str]:
        """Makes the checks that need no image. Returns the images' URLs."""
        if (count := request.num_streams) > MAX_STREAMS:
            raise InvalidRequestError(
                f"The request asks for {count} streams; the most is {MAX_STREAMS}.", "n"
            )
        urls = [image.url for image in request.image_urls()]
        if urls and not self.text.images:
            raise InvalidRequestError(f"The request has an image, and {self.text.why_no_images}.", "images")
        if urls and self._settings.backend == "transformers":
            raise InvalidRequestError(
                "The request has an image, and --backend transformers takes none.", "images"
            )
        return urls

    def _make_specs(
        self, request: Request, images: list[bytes], model: ModelInfo
    ) -> tuple[list[StreamSpec], GrammarRequest | None]:
        """Returns the streams without their grammar, and the source from which that is to be compiled."""
        is_openai = isinstance(request, OpenAIRequest)
        values = (_OPENAI_DEFAULTS if is_openai else {}) | self._defaults | _given_options(request)
        values["top_k"] = min(max(values.get("top_k", 0), 0), model.vocab_size)
        values["logprobs"] = request.num_logprobs()
        seed = values["seed"] if "seed" in values else secrets.randbits(48)
        for name in ("logit_bias", "stop_token_ids"):
            check_ids(values.get(name, ()), name, model.vocab_size)
        if request.max_completion_tokens:
            values["max_tokens"] = request.max_completion_tokens
        stop = [values["stop"]] if isinstance(values.get("stop"), str) else values.get("stop", [])
        is_constrained = request.constraints() or request.forces_a_call

        specs: list[StreamSpec] = []
        for prompt in self.prompts.encode(request, images, model):
            if not specs:
                grammar_source = grammar_request(request, prompt.thinking)
            ignores_eos = values.get("ignore_eos") and not grammar_source
            stop_strings = stop if is_constrained else stop + prompt.stop
            first = StreamSpec(
                id=new_stream_id(),
                index=len(specs),
                fingerprint=model.fingerprint,
                short_context=model.short_context,
                created=time.time(),
                prompt_ids=prompt.ids,
                max_tokens=_max_tokens(values, len(prompt.ids), model),
                sampling=_from_values(SamplingParams, values | {"seed": seed}),
                options=_from_values(StreamOptions, values),
                eos_token_ids=[] if ignores_eos else self.text.end_token_ids,
                stop_token_ids=values.get("stop_token_ids", []),
                stop=list(dict.fromkeys(filter(None, stop_strings))),  # without blanks or repeats
                **routing_fields(request),
                reply=prompt.reply,
                images=prompt.images,
                prompt_logprobs=request.num_prompt_logprobs(),
            )
            specs.append(first)
            # An OpenAI reply copies the first choice's prompt logprobs. A native stream needs its own.
            prompt_logprobs = None if is_openai else first.prompt_logprobs
            for i in range(1, request.n or 1):
                sampling = replace(first.sampling, seed=seed + i)
                specs.append(
                    replace(
                        first,
                        id=new_stream_id(),
                        index=len(specs),
                        sampling=sampling,
                        prompt_logprobs=prompt_logprobs,
                    )
                )
        return specs, grammar_source


def _max_tokens(values: dict[str, Any], num_prompt_tokens: int, model: ModelInfo) -> int:
    max_length = min(values.get("max_length", model.max_model_len), model.max_model_len)
    if max_length <= num_prompt_tokens:
        message = f"`max_length` is {max_length}, and the prompt alone has {num_prompt_tokens} tokens."
        raise InvalidRequestError(message, "max_length")
    return int(min(values.get("max_tokens", max_length), max_length - num_prompt_tokens))
