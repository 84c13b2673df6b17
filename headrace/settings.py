"""Every setting of a cluster. Each is a flag, a HEADRACE_* variable and a key of the YAML config."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import Field, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from headrace.model_entries import OF_ONE_MODEL, own_settings, spelled_plainly, with_entries
from headrace.protocol.blocks import BLOCK_SIZE
from headrace.protocol.errors import StartupError
from headrace.protocol.fields import explain
from headrace.protocol.options import Options
from headrace.protocol.parsers import ReasoningParser, ToolCallParser
from headrace.setting_types import (
    SUFFIXED,
    SUFFIXED_OR_AUTO,
    CpuVariant,
    Dtype,
    Hosts,
    JsonObject,
    JsonObjects,
    JsonOptions,
    Key,
    Keys,
    KvCacheDtype,
    NamedPaths,
    Names,
    Origins,
    OtlpEndpoint,
)
from headrace.streams.keys import Keyspace
from headrace.vllm_settings import from_vllm

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="HEADRACE_",
        env_ignore_empty=True,
        extra="forbid",
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
    )

    model: str = Field(DEFAULT_MODEL, min_length=1)
    """A Hugging Face Hub id, or a folder."""
    revision: str | None = Field(None, min_length=1)
    """A branch, tag or commit of --model on the Hub. Default: main, as it was when it was cached."""
    hf_overrides: JsonObject = Field(default_factory=dict)
    """Changes to the config.json of --model, as JSON, such as YaRN for a longer context."""
    served_model_name: str | None = None
    """The model's name in requests and replies. Default: the value of --model."""
    tokenizer: str | None = None
    """A Hub id, a folder, a tokenizer.json or a tekken.json. Default: the model's own."""
    chat_template: str | None = None
    """A template's name, file or text. Default: the model's own, else one chosen by its id."""
    tool_call_parser: ToolCallParser | None = None
    """The format of the model's tool calls, by vLLM's name. Default: that of its template."""
    reasoning_parser: ReasoningParser | None = None
    """The format of the model's reasoning, by vLLM's name. Default: that of its template."""
    trust_remote_code: bool = False
    """Runs the Python code that comes with the model."""
    draft_model: str | None = None
    """A smaller model with the same vocabulary, to guess tokens for `speculative` requests."""
    mtp: bool = False
    """Guesses tokens with the model's own multi-token prediction head. Requests then speculate by default."""
    models: JsonObjects = Field(default_factory=list)
    """More models behind the same address, as JSON: each has a `model` and any settings of its own."""
    enable_lora: bool = False
    """Lets the model take LoRA adapters, which a request picks by `model`."""
    lora_modules: NamedPaths = Field(default_factory=dict)
    """Adapters to load at start, each as name=path. It implies --enable-lora."""
    max_loras: int | None = Field(None, ge=1, le=256)
    """The adapters on each replica's device at once. Default: 16, or what an eighth of the memory holds."""
    max_lora_rank: int = Field(64, ge=1, le=512)
    """The highest rank of an adapter. Room for it is reserved `max_loras` times."""
    embedding_model: str | None = None
    """The model behind /v1/embeddings. Default: the served one."""
    served_embedding_model_name: str | None = None
    """Its name in requests and replies. Default: the value of --embedding-model."""
    rerank_model: str | None = None
    """The model behind /v1/rerank and /v1/score: a cross-encoder, or Qwen3-Reranker."""
    served_rerank_model_name: str | None = None
    """Its name in requests and replies. Default: the value of --rerank-model."""
    allowed_media_domains: Hosts = Field(default_factory=list)
    """Hosts that image URLs may point to, separated by commas. Default: data: URLs only."""
    replicas: int | None = Field(None, ge=0)
    """Copies of the model; 0 needs --max-replicas. Default: one, or for a lone model what the GPUs hold."""
    max_replicas: int | None = Field(None, ge=1)
    """Scales with the load, from --replicas (or one) up to this."""
    prefill_replicas: int = Field(0, ge=0)
    """More copies of the model, which compute long prompts and hand their blocks to the others."""
    prefill_min_tokens: int = Field(256, ge=2 * BLOCK_SIZE)
    """The uncached tokens from which a prompt goes to a prefill replica."""
    scale_up_delay_s: float = Field(5, ge=0, allow_inf_nan=False)
    """How long the load must be too high before a replica is added."""
    scale_down_delay_s: float = Field(300, ge=0, allow_inf_nan=False)
    """How long it must be low before one is removed."""
    gateways: int = Field(1, ge=1)
    """Gateway processes. They share --port; behind Serve's proxy, each has a node of its own."""
    routers: int | None = Field(None, ge=1, le=2)
    """With 2, one stands by on another node. The default is 2 given two nodes and two replicas."""
    shutdown_timeout: float = Field(25, ge=0, le=86_400)
    """The seconds that open streams get to finish after SIGTERM."""
    num_gpus: float = Field(1, ge=0.01, le=1)
    """The share of a GPU that a replica takes, where there are GPUs."""
    gpu_memory_utilization: float = Field(1, gt=0, le=1)
    """The most of a GPU's memory that a replica uses, if that is less than --num-gpus."""
    tensor_parallel: int = Field(1, ge=1, le=64)
    """Splits each replica over so many GPUs of one node."""
    host: str = "127.0.0.1"
    """The address to listen on. Beyond loopback it needs --api-key or --allow-unauthenticated."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on; 0 takes a free one."""
    api_key: Key | None = None
    """A bearer token that every route but /health and /ready asks for."""
    api_keys: Keys = Field(default_factory=list)
    """More keys, separated by commas. Each has its own streams, cache and share of the queue."""
    admin_key: Key | None = None
    """A bearer token for the routes that change models, adapters and weights. Without it, they are closed."""
    allow_unauthenticated: bool = False
    """Listen beyond loopback without an API key."""
    allowed_origins: Origins = Field(default_factory=list)
    """Sites whose pages may call the API (CORS), separated by commas or as JSON; * is any. Default: none."""
    allowed_methods: Names = Field(default_factory=lambda: ["*"])
    """The methods that they may use. Default: any."""
    allowed_headers: Names = Field(default_factory=lambda: ["*"])
    """The headers that they may send. Default: any."""
    allow_credentials: bool = False
    """Lets them send cookies, as a proxy in front may need."""
    request_log: str | None = Field(None, min_length=1)
    """A file for a line of JSON about each request. Default: one in ~/.local/state/headrace."""
    otlp_traces_endpoint: OtlpEndpoint | None = None
    """Sends OpenTelemetry spans there: http://HOST:4317 by gRPC, or http://HOST:4318/v1/traces by HTTP."""
    address: str | None = None
    """A Ray cluster that this machine is a node of: 'auto' or HOST:PORT. Default: an embedded one."""
    redis_url: SecretStr | None = None
    """redis://, rediss:// or unix://. Default: an embedded Redis."""
    namespace: str = Field("default", pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    """Keeps clusters that share a Redis or a Ray cluster apart."""
    stream_ttl_s: int = Field(600, ge=10, le=2**30)
    """How long a finished stream can still be read."""
    storage_mib: int = Field(256, ge=1, le=2**20)
    """What all files and batches may take in Redis. Never more than a third of its maxmemory."""
    tenant_storage_mib: int | None = Field(None, ge=1, le=2**20)
    """What one key's files and batches may take. Default: an equal share."""
    max_file_mib: int = Field(200, ge=1, le=2**20)
    """The largest upload to /v1/files."""
    max_batch_requests: int = Field(50_000, ge=1, le=10**6)
    """The most requests in a batch."""
    file_ttl_s: int = Field(30 * 86_400, ge=1, le=2**30)
    """How long a file is kept, and a batch after its end."""
    response_ttl_s: int = Field(3600, ge=10, le=2**30)
    """How long a stored response of /v1/responses can be read and continued, from its end."""

    backend: Literal["auto", "cpu", "cuda", "reference", "transformers"] = "auto"
    """cpu is the C++ kernels, cuda the Triton ones, reference plain torch, transformers the fallback."""
    dtype: Dtype = "auto"
    """The number format. The cpu back end runs bfloat16 and int16; auto takes int16 where it is fast."""
    quantize: Literal["int8", "fp8", "int4"] | None = None
    """Rounds the plain weights at load, which saves memory and speeds up decoding."""
    quantization: str | None = None
    """vLLM's flag, never needed. It names the checkpoint's method; fp8 on a plain one is --quantize fp8."""
    repeatable: bool = False
    """On a GPU, matrix products that the batch cannot change. The cpu back end always has them."""
    cpu_variant: CpuVariant = "auto"
    """The instruction set of the cpu back end. Default: the best that this CPU has."""
    threads: int | None = Field(None, ge=1, le=1024)
    """Compute threads of each replica. Default: an equal share of the cores."""
    max_model_len: Annotated[int | None, Field(ge=2), SUFFIXED_OR_AUTO] = None
    """The most tokens of prompt and output together, such as 4096 or 4K. Default: the model's context."""
    max_prompt_ratio: float = Field(0.9, ge=0, le=1)
    """The share of the context that a prompt may take; 0 leaves only the context's own limit."""
    kv_cache_tokens: Annotated[int | None, Field(ge=BLOCK_SIZE), SUFFIXED] = None
    """Each replica's KV cache: the memory of so many tokens in every attention layer, so windows stretch it.
    Default: an eighth of the memory, at most 4 GiB; on a GPU, what is free."""
    kv_cache_dtype: KvCacheDtype = "auto"
    """fp8 (or fp8_e4m3) rounds keys and values to 8 bits, so the same memory holds about twice the tokens."""
    kv_offloading_size: float = Field(0, ge=0, allow_inf_nan=False)
    """GiB of host memory in which each replica keeps a copy of its blocks. It should exceed the KV cache."""
    kv_offloading_dir: str | None = Field(None, min_length=1)
    """A folder on each node in which replicas keep blocks, also across a restart. Default: none."""
    kv_offloading_dir_size: float = Field(64, gt=0, allow_inf_nan=False)
    """GiB that each replica may fill in that folder."""
    kv_transfer: bool = True
    """Replicas pull blocks from each other, and one that drains hands its own over."""
    max_num_seqs: int | None = Field(None, ge=1)
    """Streams that one replica runs at once, if their recurrent states fit. Default: 64; 256 on a GPU."""
    max_num_batched_tokens: Annotated[int | None, Field(ge=1), SUFFIXED] = None
    """The most tokens that one step computes. Default: 512; 2048 on a GPU, or 8192 with 70 GiB of it."""
    target_step_ms: float = Field(140, ge=0, allow_inf_nan=False)
    """While streams run, prompts are read in steps of about this length; 0 turns that off."""
    max_queued_streams: int = Field(1024, ge=0)
    """Streams that may wait for a replica. More get HTTP 429."""
    request_memory_mib: int = Field(256, ge=16)
    """The large request bodies that a gateway holds at once; one key may have half. More get HTTP 429."""
    context_ttl_s: float = Field(300, ge=0, allow_inf_nan=False)
    """How long a context key's blocks are evicted last, from the end of its latest stream."""
    replica_timeout_s: float = Field(10, ge=2, le=3600)
    """The streams of a replica that hangs move within this time."""
    routing: Literal["cache", "round_robin"] = "cache"
    """round_robin ignores caches and load. It is there to measure against."""
    override_generation_config: JsonOptions = Field(default_factory=Options)
    """Defaults for request fields, as JSON, over those of the model's generation config."""

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        if self.max_replicas and self.max_replicas < (self.replicas or 1):
            raise ValueError("have `max_replicas` below `replicas`")
        if self.replicas == 0 and not self.max_replicas:
            raise ValueError("have `replicas: 0`, which needs `max_replicas`")
        return self

    @model_validator(mode="after")
    def _lets_prefill_replicas_transfer(self) -> Self:
        if self.prefill_replicas and not self.kv_transfer:
            raise ValueError("have `prefill_replicas`, which needs `kv_transfer`")
        return self

    @model_validator(mode="after")
    def _keeps_the_admin_key_apart(self) -> Self:
        if self.admin_key in self.all_keys:
            raise ValueError("have an `admin_key` that is also an API key")
        return self

    @model_validator(mode="after")
    def _names_each_model_once(self) -> Self:
        if self.lora_modules:
            self.enable_lora = True
        try:
            names = [name for each in self.all_models() for name in (each.model_name, *each.lora_modules)]
        except StartupError as error:
            raise ValueError(f"have a fault in `models`: {error.message.removesuffix('.')}") from None
        encoders = self.embedding_model_name, self.rerank_model_name
        if taken := [
            name for index, name in enumerate(names) if index and name in (*names[:index], *encoders)
        ]:
            raise ValueError(f"give two models the name {taken[0]!r}; set `served_model_name`")
        return self

    @model_validator(mode="after")
    def _keeps_the_tokenizer_at_the_revision(self) -> Self:
        if self.revision and self.tokenizer == self.model:
            self.tokenizer = None
        return self

    @property
    def all_keys(self) -> list[SecretStr]:
        return [self.api_key, *self.api_keys] if self.api_key else self.api_keys

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def embedding_model_name(self) -> str | None:
        return self.embedding_model and (self.served_embedding_model_name or self.embedding_model)

    @property
    def rerank_model_name(self) -> str | None:
        return self.rerank_model and (self.served_rerank_model_name or self.rerank_model)

    @property
    def least_replicas(self) -> int:
        return 1 if self.replicas is None else self.replicas

    @property
    def scales_to_zero(self) -> bool:
        return self.replicas == 0

    @property
    def has_manager(self) -> bool:
        """And so a registry."""
        return bool(self.admin_key or self.enable_lora or self.models)

    def all_models(self) -> list["Settings"]:
        """The main one first."""
        return [self, *map(self.of_entry, self.models)]

    def of_entry(self, entry: dict[str, Any]) -> "Settings":
        """The settings of an added model. Raises StartupError."""
        shared: dict[str, Any] = {
            name: value for name, value in self if name not in (*OF_ONE_MODEL, "models")
        }
        shared["replicas"] = 1
        try:
            return _WithoutVariables(**shared | own_settings(entry))
        except ValidationError as error:
            raise StartupError(f"For {entry['model']!r:.200}, {explain(error, 'the settings')[0]}") from None

    def keyspace(self) -> Keyspace:
        if self.redis_url is None:
            raise StartupError("This deployment needs `redis_url`.")
        return Keyspace(self.redis_url.get_secret_value(), self.namespace, self.stream_ttl_s)


class _WithoutVariables(Settings):
    """The variables are the main model's."""

    @classmethod
    def settings_customise_sources(  # type: ignore[override]
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, **others: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)


def load_settings(config: Path | str | None = None, **given: Any) -> Settings:
    """Arguments win over the environment, and the environment over the YAML file `config`.

    The arguments and the file may also use vLLM's names.
    """
    try:
        stated = from_vllm({name: value for name, value in given.items() if value is not None})
        stated = EnvSettingsSource(Settings)() | stated
        saved = {} if config is None else from_vllm(_read_config(Path(config)))
        merged = saved | stated
        if "models" in merged:
            merged |= with_entries(merged, Settings.model_fields)
        return Settings(**merged)
    except ValidationError as error:
        raise StartupError(f"Setting {explain(error, 'the settings')[0]}") from None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:  # without its excerpt of the file, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise StartupError(f"{path}, line {line}, is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not UTF-8 text: {str(error).splitlines()[0]}.") from None
    if not isinstance(content or {}, dict):
        raise StartupError(f"{path} must hold `setting: value` lines.")
    return spelled_plainly(content or {})
