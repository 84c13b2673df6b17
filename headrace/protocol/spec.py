"""One stream's request with every default filled in: what Redis stores and a replica runs."""

import json
import math
from dataclasses import dataclass, field

RECORD_VERSION = 1


@dataclass(frozen=True, slots=True)
class SamplingParams:
    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many alternatives to report; None reports nothing


@dataclass(frozen=True, slots=True)
class StreamOptions:
    max_token_latency_ms: float = 30.0
    batch_size: int | None = None
    buffer_size: int = 100
    stream_partial_tokens: bool = False
    include_timing: bool = True
    skip_special_tokens: bool = True
    emit_tokens: bool = True
    include_confidence: bool = False
    min_confidence: float = 0.0
    min_token_interval_ms: float = 0.0
    timeout_ms: float | None = None
    speculative: bool = False


@dataclass(frozen=True, slots=True)
class PromptImage:
    data: str  # the file, in base64
    digest: str  # of the file and the grid
    rows: int
    columns: int
    start: int  # where its placeholder is in the prompt
    end: int


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """What to look for in the output, beside its text."""

    tools: list[str] = field(default_factory=list)
    parallel_tool_calls: bool = True
    thinking: str = "never"  # or "optional": the reply may open with <think>; or "open": the prompt has


@dataclass(frozen=True, slots=True)
class StreamSpec:
    """A new field has a default that means what older records meant."""

    id: str
    index: int
    fingerprint: str
    created: float
    prompt_ids: list[int]
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    options: StreamOptions = field(default_factory=StreamOptions)
    eos_token_ids: list[int] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    stop: list[str] = field(default_factory=list)
    context_key: str = ""
    cache_salt: str = ""
    grammar: str = ""  # in llguidance's JSON
    reply: ReplyFormat = field(default_factory=ReplyFormat)
    images: list[PromptImage] = field(default_factory=list)
    prompt_logprobs: int | None = None
    priority: int = 0
    tenant: str = ""
    pooling: str = ""  # mean, cls or lasttoken, for a stream whose result is the prompt's embedding

    @property
    def deadline(self) -> float:
        """On the clock of `created`."""
        return self.created + (self.options.timeout_ms or math.inf) / 1000

    def to_json(self) -> str:
        # Not asdict(), which would copy the prompt one id at a time.
        return json.dumps(
            self,
            default=lambda part: {name: getattr(part, name) for name in part.__slots__},
            separators=(",", ":"),
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> "StreamSpec":
        fields = json.loads(text)
        sampling = fields.pop("sampling")
        sampling["logit_bias"] = {int(token): bias for token, bias in sampling["logit_bias"].items()}
        options = StreamOptions(**fields.pop("options"))
        fields["reply"] = ReplyFormat(**fields.get("reply", {}))
        fields["images"] = [PromptImage(**image) for image in fields.get("images", ())]
        return cls(**fields, sampling=SamplingParams(**sampling), options=options)
