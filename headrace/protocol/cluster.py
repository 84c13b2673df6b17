"""What the gateway and the replicas tell the router."""

import json
from dataclasses import asdict, dataclass, field


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """The facts of a loaded model that requests are checked against."""

    fingerprint: str
    vocab_size: int
    max_model_len: int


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
    pending_tokens: int = 0
    kv_used_tokens: int = 0
    images_encoded: int = 0
    draft_tokens: int = 0
    draining: int = 0  # streams that the engine has finished, and whose paced events are still going out


@dataclass(frozen=True, slots=True)
class Report:
    """A replica's state, and the block hashes (in hex) that it gained and lost since its last report."""

    status: ReplicaStatus
    model: ModelInfo
    stored: list[str] = field(default_factory=list)
    evicted: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps([asdict(self.status), asdict(self.model), self.stored, self.evicted])

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report":
        status, model, stored, evicted = json.loads(text)
        return cls(ReplicaStatus(**status), ModelInfo(**model), stored, evicted)


@dataclass(frozen=True, slots=True)
class Ticket:
    """What the router needs to know of a stream to place it."""

    stream_id: str
    num_tokens: int
    block_hashes: list[bytes]
    context_key: str = ""
    request_id: str = ""  # the same for streams that were submitted together


@dataclass(frozen=True, slots=True)
class ClusterState:
    router: dict[str, int | str]
    replicas: list[ReplicaStatus]  # those that take streams
    model: ModelInfo | None  # None until a replica has reported
