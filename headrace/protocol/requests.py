"""Request bodies. docs/api.md explains each field; a null is the same as leaving the field out."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

MAX_STREAMS = 256  # of one request
MAX_STOPS, MAX_STOP_LENGTH = 32, 256
MAX_KEY_LENGTH = 256


def _expecting(description: str) -> WrapValidator:
    """One sentence in place of an error for each member of a union."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(validate)


def _only(*neutral: Any) -> WrapValidator:
    """For an OpenAI field that Headrace lacks: accepts the values that change nothing."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> None:
        if value is not None and value not in neutral:
            raise ValueError("is not supported")

    return WrapValidator(validate)


Count = Annotated[StrictInt, Field(ge=1, le=2**31)]
Key = Annotated[str, Field(max_length=MAX_KEY_LENGTH)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Fraction = Annotated[float, Field(ge=0, le=1)]
NumLogprobs = Annotated[StrictInt, Field(ge=0, le=20)]
TokenIds = Annotated[list[StrictInt], Field(max_length=2**21, fail_fast=True)]
StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stop = Annotated[
    StopString | Annotated[list[StopString], Field(max_length=MAX_STOPS, fail_fast=True)],
    _expecting(f"a string or up to {MAX_STOPS} strings, of at most {MAX_STOP_LENGTH} characters each"),
]
Prompt = Annotated[
    str | TokenIds | Annotated[list[str | TokenIds], Field(max_length=MAX_STREAMS, fail_fast=True)],
    _expecting(f"a string, a list of token ids, or a list of up to {MAX_STREAMS} of those"),
]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _keep_one_unknown_field(cls, data: Any) -> Any:
        """Listing a million faults would hold the GIL for seconds."""
        known = cls.model_fields
        if isinstance(data, dict) and len(data) > len(known):
            unknown = next(name for name in data if name not in known)
            return {name: data[name] for name in (*known, unknown) if name in data}
        return data


class Options(_Body):
    """The fields that a server has defaults for."""

    max_tokens: Count | None = None
    seed: Annotated[StrictInt, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Annotated[StrictInt, Field(ge=-1)] | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: (
        Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=4096, fail_fast=True)]
        | None
    ) = None
    stop: Stop | None = None
    stop_token_ids: Annotated[TokenIds, Field(max_length=256)] | None = None
    ignore_eos: bool | None = None

    max_token_latency_ms: Annotated[float, Field(ge=0, le=60_000)] | None = None
    batch_size: Count | None = None
    buffer_size: Annotated[StrictInt, Field(ge=1, le=10_000)] | None = None
    stream_partial_tokens: bool | None = None
    include_timing: bool | None = None
    skip_special_tokens: bool | None = None


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    """Other fields, such as `name` and `tool_calls`, go to the chat template as they are."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: (
        Annotated[
            str | Annotated[list[TextPart], Field(fail_fast=True)],
            _expecting("a string or a list of text parts; this model reads only text"),
        ]
        | None
    ) = None

    def for_template(self) -> dict[str, Any]:
        return self.model_dump() | {"role": "system" if self.role == "developer" else self.role}

    @property
    def num_characters(self) -> int:
        content = self.content or ""
        return len(content) if isinstance(content, str) else sum(len(part.text) for part in content)


Messages = Annotated[list[Message], Field(min_length=1, max_length=10_000, fail_fast=True)]


class Request(Options):
    model: str | None = None
    n: Annotated[StrictInt, Field(ge=1, le=MAX_STREAMS)] | None = None
    max_completion_tokens: Count | None = None
    context_key: Key | None = None
    prompt_cache_key: Key | None = None
    cache_salt: Key | None = None
    user: str | None = None

    def source(self) -> list[Message] | list[str | list[int]]:
        """One conversation, or any number of raw prompts."""
        raise NotImplementedError

    def num_logprobs(self) -> int | None:
        raise NotImplementedError


def _prompts(prompt: Any) -> list[str | list[int]]:
    is_many = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return prompt if is_many else [prompt]


class StreamRequest(Request):
    prompt: Prompt | None = None
    messages: Messages | None = None
    logprobs: NumLogprobs | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("needs either `prompt` or `messages`")
        return self

    def source(self) -> list[Message] | list[str | list[int]]:
        return self.messages or _prompts(self.prompt)

    def num_logprobs(self) -> int | None:
        return self.logprobs


class UsageOptions(BaseModel):
    include_usage: bool | None = None


class OpenAIRequest(Request):
    stream: bool | None = None
    stream_options: UsageOptions | None = None


class CompletionRequest(OpenAIRequest):
    prompt: Prompt
    logprobs: NumLogprobs | None = None
    echo: Annotated[Any, _only(False)] = None
    best_of: Annotated[Any, _only(1)] = None
    suffix: Annotated[Any, _only("")] = None

    def source(self) -> list[str | list[int]]:
        return _prompts(self.prompt)

    def num_logprobs(self) -> int | None:
        return self.logprobs


class ChatRequest(OpenAIRequest):
    messages: Messages
    logprobs: bool | None = None
    top_logprobs: NumLogprobs | None = None
    tools: Annotated[Any, _only([])] = None
    tool_choice: Annotated[Any, _only("none", "auto")] = None
    response_format: Annotated[Any, _only({"type": "text"})] = None
    modalities: Annotated[Any, _only(["text"])] = None
    # These change no output.
    parallel_tool_calls: bool | None = None
    store: bool | None = None
    metadata: dict[str, Any] | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None

    @model_validator(mode="after")
    def _asks_for_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("has `top_logprobs` without `logprobs: true`")
        return self

    def source(self) -> list[Message]:
        return self.messages

    def num_logprobs(self) -> int | None:
        return self.top_logprobs or 0 if self.logprobs else None


def explain(error: ValidationError, subject: str) -> tuple[str, str | None]:
    """The first fault as one sentence, and its field. It never quotes the input, which may be a secret."""
    fault = error.errors(include_url=False, include_input=False)[0]
    field = ".".join(str(part)[:80] for part in fault["loc"] if part != "[key]") or None
    name = f"`{field}`" if field else subject
    match fault["type"]:
        case "extra_forbidden":
            return f"{name} is unknown or not supported.", field
        case "missing":
            return f"{name} is required.", field
        case "value_error":
            return f"{name} {fault['ctx']['error']}.", field
    return f"{name} is invalid: {fault['msg'][0].lower()}{fault['msg'][1:]}.", field
