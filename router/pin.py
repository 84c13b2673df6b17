"""Sends a call to the replica named by its `target` argument. All use of this alpha API is here."""

import time

from ray.serve.config import RequestRouterConfig
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from headrace.router import membership

_PATIENCE_S = 2


class PinningRouter(RequestRouter):  # type: ignore[misc]
    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        target = None
        if pending_request is not None:
            pending_request.routing_context.should_backoff = True  # or Serve retries in a busy loop
            if time.time() - pending_request.created_at < _PATIENCE_S:
                target = pending_request.kwargs.get("target")
        # Waiting for a replica that is gone or hung would block other calls, so any gets it, and declines.
        return [
            [each for each in candidate_replicas if each.replica_id.unique_id == target] or candidate_replicas
        ]

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        membership.serving[self._deployment_id.app_name] = {each.replica_id.unique_id for each in replicas}


def pinning() -> RequestRouterConfig:
    return RequestRouterConfig(request_router_class=f"{__name__}:{PinningRouter.__name__}")
