"""Where a stream lives in Redis, and for how long."""

from dataclasses import dataclass
from hashlib import blake2b

from headrace.streams.topology import CLUSTER_SCHEMES

# An open stream's keys are renewed by its router and its replica, so they lapse only if both are gone.
OPEN_TTL_S = 300
LEASE_MS = 3000  # after which another router may adopt a stream


@dataclass(frozen=True, slots=True)
class Keyspace:
    url: str
    namespace: str = "default"
    finished_ttl_s: int = 600

    @property
    def is_cluster(self) -> bool:
        """Redis Cluster, where each name has a hash tag and pub/sub is sharded."""
        return self.url.startswith(CLUSTER_SCHEMES)

    @property
    def publish(self) -> str:
        """The command."""
        return "SPUBLISH" if self.is_cluster else "PUBLISH"

    def channel(self, stream_id: str) -> str:
        return f"headrace:{self.namespace}:stream:{self._tagged(stream_id)}"

    def keys(self, stream_id: str) -> tuple[str, str, str]:
        channel = self.channel(stream_id)
        return f"{channel}:state", f"{channel}:log", f"{channel}:ids"

    def stream_id(self, key: str) -> str:
        return key.split(":")[-2].strip("{}")

    def prompt(self, name: str) -> str:
        """What the choices of one request share."""
        return f"{self.channel(name)}:prompt"

    def response(self, stream_id: str) -> str:
        """A finished response, which outlives its stream."""
        return f"{self.channel(stream_id)}:response"

    def assignments(self, replica_id: str) -> str:
        """A channel."""
        return self._control(f"assignments:{replica_id}")

    def leader(self, cluster_id: str) -> str:
        return self._control(f"{cluster_id}:leader")

    def reports_channel(self, cluster_id: str) -> str:
        return self._control(f"{cluster_id}:reports")

    def demand(self, pool: str) -> str:
        return self._control(f"{pool}:demand")

    def registry(self, cluster_id: str) -> str:
        return self._control(f"{cluster_id}:registry")

    def leases(self) -> str:
        return self._control("leases")

    def orders(self, replica_id: str) -> str:
        return self._control(f"orders:{replica_id}")

    def submission(self, idempotency_key: str) -> str:
        return self._control(f"submission:{blake2b(idempotency_key.encode(), digest_size=16).hexdigest()}")

    def storage(self) -> str:
        """It begins the keys of files and batches."""
        return self._control("storage")

    def _control(self, name: str) -> str:
        """Outside `headrace:*`, which shows only streams."""
        return f"headrace-control:{self.namespace}:{self._tagged(name)}"

    def _tagged(self, name: str) -> str:
        return f"{{{name}}}" if self.url.startswith(CLUSTER_SCHEMES) else name
