"""What the gateway, the router and the replicas tell each other."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import orjson

from headrace.protocol.blocks import HASH_VERSION, context_of, hash_blocks, long_root_hash, root_hash
from headrace.protocol.registry import pool_id
from headrace.protocol.spec import StreamSpec

# Of reports, assignments and orders. Readers skip the fields that they do not know, so a new field keeps it.
CONTROL_VERSION = 2

START_PATIENCE_S = 300.0  # for a replica of a model that has none

Record = TypeVar("Record")


def application_name(namespace: str) -> str:
    """In Ray Serve."""
    return f"headrace-{namespace}"


def model_application(main: str, cluster_id: str, model: str) -> str:
    """That of a model's replicas. `main` is the one with the gateway. No namespace has a plus sign."""
    return f"{main}+{pool_id(cluster_id, model)}" if model else main


class Question(NamedTuple):
    """An HTTP request that travels over Ray."""

    method: str
    url: str
    headers: dict[str, str]
    body: bytes


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """The facts of a loaded model that requests are checked against."""

    fingerprint: str
    vocab_size: int
    max_model_len: int
    aliases: tuple[str, ...] = ()  # the fingerprints that earlier releases gave the same weights
    short_context: int = 0  # a longer sequence has LongRoPE's long factors; 0 for a model with one set

    def is_named(self, fingerprint: str) -> bool:
        return fingerprint == self.fingerprint or fingerprint in self.aliases


@dataclass(frozen=True, slots=True)
class ReplicaStatus:
    id: str
    node: str
    pid: int
    backend: str
    variant: str
    dtype: str
    threads: int
    kv_cache_tokens: int
    running: int = 0
    queued: int = 0
    pending_tokens: int = 0  # prompt tokens that wait for prefill
    unread_tokens: int = 0  # the same, with a shared prefix counted once
    waiting_tokens: int = 0  # of those, the ones that have no blocks yet
    prompt_tokens: int = 0  # since the replica started
    cached_tokens: int = 0  # of those
    kv_used_tokens: int = 0
    kv_kept_tokens: int = 0  # cached for live context keys, and not in use
    contexts: int = 0
    prompt_tokens_per_s: int = 0
    images_encoded: int = 0
    draft_tokens: int = 0
    draining: int = 0  # streams that the engine has finished, and whose paced events are still going out
    max_num_seqs: int = 64  # streams that it runs at once
    model: str = ""  # its key in the registry
    state: str = "serving"  # or else it takes no streams: "asleep", "reading_weights" or "without_weights"
    weight_version: str = "0"
    adapters: list[str] = field(default_factory=list)  # the keys of those on its device
    role: str = "decode"  # or "prefill": it takes no streams, and computes others' long prompts
    is_leaving: bool = False
    tier_tokens_per_s: dict[str, int] = field(default_factory=dict)  # at which it has lately loaded from each


@dataclass(frozen=True, slots=True)
class Report:
    """A replica's state, and the block hashes (in hex) that it gained and lost since its last report.

    A report with `contexts` is whole: it has all the replica's live contexts and all its blocks.
    """

    status: ReplicaStatus
    model: ModelInfo
    stored: list[str] = field(default_factory=list)
    evicted: list[str] = field(default_factory=list)
    number: int = 0
    contexts: list[str] | None = None
    tally: dict[str, float] | None = None  # since the replica started; in one report a second

    # Streams, each with the turn of its assignment:
    taken: dict[str, int] = field(default_factory=dict)
    ended: dict[str, int] = field(default_factory=dict)  # by this replica, and Redis has the last event
    dropped: dict[str, int] = field(default_factory=dict)  # cancelled, lost, or now another replica's

    # As `stored` and `evicted`, for each tier below the device, of the blocks that `is_sampled`:
    stored_below: dict[str, list[str]] = field(default_factory=dict)
    evicted_below: dict[str, list[str]] = field(default_factory=dict)
    adopted: list[str] = field(default_factory=list)  # contexts that a replica which left has handed to it
    address: str = ""  # where its peers can pull blocks, if they can
    least_prefill_tokens: int = 0  # of a prefill replica: the uncached tokens from which a prompt is long
    hash_version: int = HASH_VERSION
    v: int = CONTROL_VERSION

    def to_json(self) -> bytes:
        return orjson.dumps(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report | None":
        """None if it cannot be read."""
        return _read(cls, text, status=ReplicaStatus, model=ModelInfo)


class Route(NamedTuple):
    """The addresses of the other replicas that help with a stream's prompt. Empty where none does."""

    source: str = ""  # holds a prefix, whose blocks can be pulled
    prefill: str = ""  # a prefill replica, which is to compute the rest


LOCAL = Route()


@dataclass(frozen=True, slots=True)
class Assignments:
    """The streams that a replica is to run, each with its turn, and those that it is to give back."""

    run: dict[str, int] = field(default_factory=dict)
    pause: list[str] = field(default_factory=list)
    # The fields of a stream's `Route`, for those that have them.
    sources: dict[str, str] = field(default_factory=dict)
    prefills: dict[str, str] = field(default_factory=dict)
    v: int = CONTROL_VERSION

    def to_json(self) -> bytes:
        return orjson.dumps(self)

    def add(self, stream_id: str, turn: int, route: Route) -> None:
        self.run[stream_id] = turn
        for addresses, address in zip((self.sources, self.prefills), route, strict=True):
            if address:
                addresses[stream_id] = address

    def route(self, stream_id: str) -> Route:
        return Route(self.sources.get(stream_id, ""), self.prefills.get(stream_id, ""))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Assignments | None":
        return _read(cls, text)


@dataclass(frozen=True, slots=True)
class Order:
    """Asks a replica for a whole `report`, or to `release` a context."""

    kind: str
    context: str = ""
    v: int = CONTROL_VERSION

    def to_json(self) -> bytes:
        return orjson.dumps(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Order | None":
        return _read(cls, text)


@dataclass(frozen=True, slots=True)
class Ticket:
    """What the router needs to know of a stream to place it."""

    stream_id: str
    num_tokens: int
    block_hashes: list[bytes]
    context: str = ""
    request_id: str = ""  # the same for streams that were submitted together
    priority: int = 0
    tenant: str = ""
    poison_score: int = 0  # above 0 once replicas have failed under it (see router/dispatcher.py)
    fingerprint: str = ""
    deadline: float = math.inf  # by `time.time()`
    home: str = ""  # the replica that ran its context's last turn, in case the router does not know the key
    # Keys in the registry.
    model: str = ""
    weights: str = ""
    adapter: str = ""
    may_wait: bool = False  # for a replica to start, since its model scales to zero
    traceparent: str = ""

    @property
    def is_bulk(self) -> bool:
        return self.priority > 0


def make_tickets(specs: list[StreamSpec], may_wait: bool = False) -> list[Ticket]:
    """Makes a ticket for each stream of one request. The choices of one prompt share its block hashes."""
    tickets: list[Ticket] = []
    context = context_of(specs[0].context_key)
    for previous, spec in zip([None, *specs], specs, strict=False):
        if previous is None or previous.prompt_ids is not spec.prompt_ids:
            root = root_hash(spec.fingerprint, spec.cache_salt, spec.weights, spec.adapter)
            is_long = 0 < spec.short_context < len(spec.prompt_ids)
            hashes = hash_blocks(long_root_hash(root) if is_long else root, spec.prompt_ids, spec.images)
        tickets.append(
            Ticket(
                stream_id=spec.id,
                num_tokens=len(spec.prompt_ids),
                block_hashes=hashes,
                context=context,
                request_id=specs[0].id,
                priority=spec.priority,
                tenant=spec.tenant,
                fingerprint=spec.fingerprint,
                deadline=spec.deadline,
                model=spec.model,
                weights=spec.weights,
                adapter=spec.adapter,
                may_wait=may_wait,
                traceparent=spec.traceparent,
            )
        )
    return tickets


@dataclass(frozen=True, slots=True)
class ModelLoad:
    info: ModelInfo | None = None  # None until a replica has reported
    queued: int = 0
    open: int = 0
    admitted: int = 0  # by this router, so far
    places: int = 0  # slots: the sum of `max_num_seqs` over the replicas that are ready
    demand: float = 0.0
    keys_in_use: tuple[str, ...] = ()  # of the weights and adapters that open streams have


@dataclass(frozen=True, slots=True)
class ClusterState:
    router: dict[str, float | str]
    replicas: list[ReplicaStatus]  # those that take streams
    models: dict[str, ModelLoad]  # by key
    resting: list[ReplicaStatus] = field(default_factory=list)  # those that are up, and not serving
    prefilling: list[ReplicaStatus] = field(default_factory=list)  # the prefill replicas that are serving

    def of(self, model: str) -> ModelLoad:
        return self.models.get(model) or ModelLoad()


class Elsewhere(NamedTuple):
    """A standby router's answer to any call."""

    leader: str


def _read(kind: type[Record], text: str | bytes, **parts: type) -> Record | None:
    """`parts` names the fields that are records themselves."""
    try:
        fields = orjson.loads(text)
        if fields["v"] != CONTROL_VERSION:
            return None
        return _make(kind, fields | {name: _make(part, fields[name]) for name, part in parts.items()})
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


def _make(kind: type[Record], stored: dict[str, Any]) -> Record:
    known = kind.__annotations__
    fields = {name: value for name, value in stored.items() if name in known}
    for name, value in fields.items():
        if known[name] in (int, str) and type(value) is not known[name]:
            raise TypeError(name)
    return kind(**fields)
