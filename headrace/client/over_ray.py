"""Carries the HTTP routes over Ray, as unary calls on the gateway. Ray Client allows no other kind."""

import asyncio
import logging
import re
import sys
from contextlib import suppress
from functools import partial
from typing import Any

import httpx
import numpy as np
import ray
from ray.exceptions import AuthenticationError as RayAuthenticationError
from ray.exceptions import RayError

from headrace.protocol.cluster import Answer, Question, application_name
from headrace.protocol.errors import AuthenticationError, HeadraceError, UnavailableError

_ATTEMPTS = 4  # the process that a busy head forks for each Ray Client sometimes dies at once


def join_ray(address: str, **options: Any) -> None:
    """Unless the program has a Ray connection already. It never starts a cluster."""
    if ray.is_initialized():
        return
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            ray.init(address, logging_level=logging.WARNING, **options)
            return
        except Exception as error:  # Ray raises many kinds
            with suppress(Exception):
                ray.shutdown()
            if not (attempts_left and "Starting Ray client server failed" in str(error)):
                raise _explained(address, error) from error


def _explained(address: str, error: Exception) -> HeadraceError:
    text = str(error).strip()
    if isinstance(error, RayAuthenticationError) or re.search("(?i)unauthenticated|auth.*token", text):
        return AuthenticationError(
            f"Ray at {address} wants its token. Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN or "
            "RAY_AUTH_TOKEN_PATH to the cluster's token (by default in its head's ~/.ray/auth_token).",
            code="ray_token",
        )
    if theirs := re.search(r"Version mismatch.*?Ray: (\S+)\s+Python: (\S+)", text, re.S):
        return HeadraceError(
            f"The cluster at {address} has Ray {theirs[1]} on Python {theirs[2]}, and this program has Ray "
            f"{ray.__version__} on Python {sys.version.split()[0]}. Install ray=={theirs[1]} under that "
            "Python, or use the cluster's HTTP address.",
            code="ray_version",
        )
    return UnavailableError(f"Cannot reach Ray at {address}: {(text or repr(error)).splitlines()[-1]}")


class Bridge:
    """Runs inside the cluster: in the caller's process, or else as an actor of a Ray Client's."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._gateway: Any = None
        self._manager: Any = None

    async def ask(self, question: Question, timeout_s: float) -> Answer | UnavailableError:
        from ray.serve.exceptions import RayServeException

        try:
            async with asyncio.timeout(timeout_s):
                self._gateway = self._gateway or await asyncio.to_thread(self._find_gateway)
                call = self._gateway.remote(question)
                try:
                    answer: Answer = await call
                except asyncio.CancelledError:
                    call.cancel()
                    raise
            return answer
        except UnavailableError as error:
            return error
        except (RayError, RayServeException, TimeoutError):
            self._gateway = None
            return UnavailableError("The gateway is not answering.", code="dropped")

    async def upload(self, upload: str, shard: int, content: Any) -> Exception | None:
        from ray import serve
        from ray.serve.exceptions import RayServeException

        try:
            find = partial(serve.get_deployment_handle, "manager", application_name(self._namespace))
            self._manager = self._manager or await asyncio.to_thread(find)
            refusal: Exception | None = await self._manager.call.remote(
                "add_piece", upload, shard, 0, content
            )
        except (RayError, RayServeException, KeyError):
            self._manager = None
            return UnavailableError("The manager is not answering. Send the weights again.")
        return refusal

    def _find_gateway(self) -> Any:
        from ray import serve
        from ray.serve.exceptions import RayServeException

        try:
            return serve.get_app_handle(application_name(self._namespace)).ask
        except RayServeException:
            raise UnavailableError(
                f"This Ray cluster runs no Headrace in the namespace {self._namespace!r}. Deploy one with "
                "`headrace serve --address`, or give another namespace."
            ) from None


class RayCarrier(httpx.AsyncBaseTransport):
    def __init__(self, address: str, namespace: str) -> None:
        join_ray(address)
        self._bridge, self._actor = Bridge(namespace), None
        if ray.util.client.ray.is_connected():
            self._actor = ray.remote(num_cpus=0, max_restarts=-1, max_concurrency=10_000)(Bridge).remote(
                namespace
            )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        question = Question(request.method, str(request.url), dict(request.headers), await request.aread())
        ask = self._ask_actor if self._actor else self._bridge.ask
        answer = await ask(question, request.extensions["timeout"]["read"])
        if isinstance(answer, UnavailableError):
            raise httpx.ReadError(answer.message) if answer.code == "dropped" else answer
        return httpx.Response(answer.status, headers=answer.headers, content=answer.body)

    async def upload(self, upload: str, shard: int, content: bytes) -> None:
        """As an array, which Ray reads from its object store without a copy."""
        arguments = upload, shard, np.frombuffer(content, np.uint8)
        if self._actor:
            refusal = await asyncio.wrap_future(self._actor.upload.remote(*arguments).future())
        else:
            refusal = await self._bridge.upload(*arguments)
        if refusal:
            raise refusal

    async def aclose(self) -> None:
        self._actor = None  # Ray ends an actor that nobody refers to

    async def _ask_actor(self, question: Question, timeout_s: float) -> Answer | UnavailableError:
        assert self._actor
        try:
            reference = self._actor.ask.remote(question, timeout_s)
            answer: Answer | UnavailableError = await asyncio.shield(asyncio.wrap_future(reference.future()))
        except asyncio.CancelledError:
            with suppress(Exception):
                await asyncio.to_thread(ray.cancel, reference)
            raise
        except UnavailableError as error:  # Ray Client raises one that is returned
            return error
        except Exception as error:  # Ray Client raises many kinds, some of them bare
            return UnavailableError(f"The call over Ray failed: {str(error)[-300:]}", code="dropped")
        return answer
