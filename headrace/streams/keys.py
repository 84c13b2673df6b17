"""Where a stream lives in Redis, and for how long."""

from dataclasses import dataclass

# An open stream's keys are renewed by its router and its replica, so they lapse only if both are gone.
OPEN_TTL_S = 60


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
        """Outside `headrace:*`, which shows only streams."""
        return f"headrace-control:{self.namespace}:{cluster_id}:reports"
