"""Where a stream lives in Redis, and for how long."""

from dataclasses import dataclass
from hashlib import blake2b

# An open stream's keys are renewed by its router and its replica, so they lapse only if both are gone.
OPEN_TTL_S = 300
LEASE_MS = 4000  # after which another router may adopt a stream


@dataclass(frozen=True, slots=True)
class Keyspace:
    url: str
    namespace: str = "default"
    finished_ttl_s: int = 600

    def channel(self, stream_id: str) -> str:
        return f"headrace:{self.namespace}:stream:{stream_id}"

    def keys(self, stream_id: str) -> tuple[str, str, str]:
        channel = self.channel(stream_id)
        return f"{channel}:state", f"{channel}:log", f"{channel}:ids"

    def reports_channel(self, cluster_id: str) -> str:
        return self._control(f"{cluster_id}:reports")

    def demand(self, cluster_id: str) -> str:
        return self._control(f"{cluster_id}:demand")

    def leases(self) -> str:
        return self._control("leases")

    def orders(self, replica_id: str) -> str:
        return self._control(f"orders:{replica_id}")

    def submission(self, idempotency_key: str) -> str:
        return self._control(f"submission:{blake2b(idempotency_key.encode(), digest_size=16).hexdigest()}")

    def _control(self, name: str) -> str:
        """Outside `headrace:*`, which shows only streams."""
        return f"headrace-control:{self.namespace}:{name}"
