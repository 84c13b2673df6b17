"""How a gateway calls the router that leads."""

import asyncio
from contextlib import suppress
from typing import Any

from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from headrace.protocol.cluster import Elsewhere
from headrace.protocol.errors import HeadraceError, UnavailableError

RESTART_S = 45
_PATIENCE_S = {"submit": RESTART_S, "release": RESTART_S}
_USUAL_PATIENCE_S = 3
_ATTEMPT_S = 3  # a router whose node has lost power closes no connection


class RouterCaller:
    """Calls the leader, and retries: every call is idempotent. `is_patient` waits out a router's restart."""

    def __init__(self, router: DeploymentHandle, is_patient: bool = False) -> None:
        self._method, self._leader = router.call, ""
        self._patience_s = RESTART_S if is_patient else _USUAL_PATIENCE_S

    async def __call__(self, method: str, *arguments: Any) -> Any:
        try:
            async with asyncio.timeout(_PATIENCE_S.get(method, self._patience_s)):
                answer = await self._ask_leader(method, arguments)
        except (TimeoutError, RayError, RayServeException) as error:
            self._leader = ""
            raise UnavailableError("The router is not answering.") from error
        if isinstance(answer, HeadraceError):
            raise answer
        return answer

    async def _ask_leader(self, method: str, arguments: tuple[Any, ...]) -> Any:
        while True:
            asked, call = self._leader, self._method.remote(method, arguments, target=self._leader)
            with suppress(RayActorError, TimeoutError):
                async with asyncio.timeout(_ATTEMPT_S):
                    answer = await call
                if not isinstance(answer, Elsewhere):
                    return answer
                self._leader = answer.leader
                if answer.leader != asked:
                    continue
            self._leader = ""
            await asyncio.sleep(0.2)
