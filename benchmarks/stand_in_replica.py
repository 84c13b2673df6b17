"""A replica's actor on the stand-in device, at the pace of an 8B model on an H100."""

import os
from typing import Any
from unittest.mock import patch

from headrace.actors.replica import ReplicaActor

TOKEN_KIB = "HEADRACE_STAND_IN_TOKEN_KIB"
_STEP_S, _TOKENS_PER_S = 0.010, 30_000


class StandInReplica(ReplicaActor):
    async def __init__(self, settings: Any, *arguments: Any, **keywords: Any) -> None:
        from benchmarks.stand_in import StandIn, as_model

        device = StandIn(
            _STEP_S, list(range(1000, 2000)), 1 / _TOKENS_PER_S, int(os.environ[TOKEN_KIB]) << 10
        )
        with patch(
            "headrace.engine.runner.load_model", return_value=as_model(device, settings.max_model_len)
        ):
            await super().__init__(settings, *arguments, **keywords)
