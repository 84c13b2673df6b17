"""Turns a request into streams, or refuses it. Nothing later finds fault with a request."""

import secrets
import time
from collections.abc import Iterable
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import ValidationError

from headrace.models.files import read_json
from headrace.protocol.blocks import hash_blocks, root_hash
from headrace.protocol.cluster import ModelInfo, Ticket
from headrace.protocol.errors import InvalidRequestError, NotFoundError, StartupError
from headrace.protocol.requests import MAX_STREAMS, Message, OpenAIRequest, Options, Request, explain
from headrace.protocol.spec import SamplingParams, StreamOptions, StreamSpec
from headrace.settings import Settings
from headrace.text.chat import ChatTemplate
from headrace.text.tokenizer import Tokenizer

_FROM_GENERATION_CONFIG = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_OPENAI_DEFAULTS: dict[str, Any] = {"stream_partial_tokens": True, "include_timing": False}
Part = TypeVar("Part", SamplingParams, StreamOptions)


def _stated(options: Options) -> dict[str, Any]:
    return {name: value for name in Options.model_fields if (value := getattr(options, name)) is not None}


def _pick(kind: type[Part], values: dict[str, Any]) -> Part:
    return kind(**{name: values[name] for name in kind.__slots__ if name in values})


def _model_defaults(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "generation_config.json")
    values = {name: config.get(name) for name in _FROM_GENERATION_CONFIG}
    if config.get("do_sample") is False:
        values["temperature"] = 0
    try:
        return _stated(Options.model_validate(values | {"max_tokens": config.get("max_new_tokens")}))
    except ValidationError as error:
        raise StartupError(
            f"In the model's generation_config.json, {explain(error, 'the content')[0]}"
        ) from None


class Admission:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self.tokenizer = Tokenizer(folder)
        self._template = ChatTemplate(folder, self.tokenizer)
        self._settings = settings
        self._defaults = _model_defaults(folder) | _stated(settings.override_generation_config)

    def admit(self, request: Request, model: ModelInfo) -> tuple[list[StreamSpec], list[Ticket]]:
        if request.model and request.model != self._settings.model_name:
            message = f"This cluster serves {self._settings.model_name!r}, not {request.model[:200]!r}."
            raise NotFoundError(message, "model", "model_not_found")
        values = (
            (_OPENAI_DEFAULTS if isinstance(request, OpenAIRequest) else {})
            | self._defaults
            | _stated(request)
        )
        values["top_k"] = min(max(values.get("top_k", 0), 0), model.vocab_size)
        values.setdefault("seed", secrets.randbits(48))
        for name in ("logit_bias", "stop_token_ids"):
            _check_ids(values.get(name, ()), name, model)
        stop = values.get("stop", [])
        max_tokens = request.max_completion_tokens or values.get("max_tokens", model.max_model_len)
        sampling = _pick(SamplingParams, values | {"logprobs": request.num_logprobs()})
        common = StreamSpec(
            id="",
            index=0,
            fingerprint=model.fingerprint,
            created=time.time(),
            prompt_ids=[],
            max_tokens=max_tokens,
            options=_pick(StreamOptions, values),
            eos_token_ids=[] if values.get("ignore_eos") else self.tokenizer.end_token_ids,
            stop_token_ids=values.get("stop_token_ids", []),
            stop=list(dict.fromkeys(filter(None, [stop] if isinstance(stop, str) else stop))),
            context_key=request.context_key or request.prompt_cache_key or "",
            cache_salt=request.cache_salt or "",
        )

        specs: list[StreamSpec] = []
        tickets = []
        for ids in self._encode(request, model):
            hashes = hash_blocks(root_hash(model.fingerprint, common.cache_salt), ids)
            for i in range(request.n or 1):
                spec = replace(
                    common,
                    id=secrets.token_hex(16),
                    index=len(specs),
                    prompt_ids=ids,
                    max_tokens=min(max_tokens, model.max_model_len - len(ids)),
                    sampling=replace(sampling, seed=sampling.seed + i),
                )
                specs.append(spec)
                tickets.append(Ticket(spec.id, len(ids), hashes, spec.context_key, specs[0].id))
        return specs, tickets

    def _encode(self, request: Request, model: ModelInfo) -> Iterable[list[int]]:
        source = request.source()
        if isinstance(source[0], Message):
            self._check_characters(sum(message.num_characters for message in source), "messages", model)
            ids = self._template.encode([message.for_template() for message in source])
            yield self._checked(ids, "messages", model)
            return
        if (count := len(source) * (request.n or 1)) > MAX_STREAMS:
            raise InvalidRequestError(
                f"The request asks for {count} streams; the most is {MAX_STREAMS}.", "n"
            )
        for prompt in source:
            if isinstance(prompt, str) and prompt:
                self._check_characters(len(prompt), "prompt", model)
                prompt = self.tokenizer.encode(prompt)
            yield self._checked(cast(list[int], prompt), "prompt", model)

    def _check_characters(self, count: int, param: str, model: ModelInfo) -> None:
        """Refuses what no tokenizing could bring under the limit."""
        if (fewest := count // self.tokenizer.max_token_chars) >= model.max_model_len:
            self._check_length(fewest, f"{count} characters, so at least {fewest}", param, model)

    def _checked(self, ids: list[int], param: str, model: ModelInfo) -> list[int]:
        if not ids:
            raise InvalidRequestError("The prompt is empty.", param)
        self._check_length(len(ids), str(len(ids)), param, model)
        _check_ids(ids, param, model)
        return ids

    def _check_length(self, count: int, told: str, param: str, model: ModelInfo) -> None:
        context, ratio = model.max_model_len, self._settings.max_prompt_ratio
        limit, reason = (
            context - 1,
            f"a context of {context} leaves room for a reply only up to {context - 1}",
        )
        if ratio and (share := int(Fraction(str(ratio)) * context)) < limit:
            limit, reason = (
                share,
                f"the limit is {share} (--max-prompt-ratio {ratio} of a context of {context})",
            )
        if count > limit:
            raise InvalidRequestError(
                f"The prompt has {told} tokens, and {reason}.", param, "context_length_exceeded"
            )


def _check_ids(ids: Iterable[int], param: str, model: ModelInfo) -> None:
    for token_id in ids:
        if not 0 <= token_id < model.vocab_size:
            message = f"`{param}` has the token id {token_id}; this model's are 0 to {model.vocab_size - 1}."
            raise InvalidRequestError(message, param)
