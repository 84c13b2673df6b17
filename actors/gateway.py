"""The gateway as a Serve deployment: Serve's ingress, and if asked a listener of its own."""

import asyncio
import contextvars
import gc
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import httpx
import uvicorn
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from headrace.actors.downloads import download_for_gateway
from headrace.api.app import create_app
from headrace.api.batches.runner import Runner
from headrace.api.connections import BoundedProtocol
from headrace.api.draining import Drain
from headrace.api.embeddings import Embeddings
from headrace.api.gateway import Gateway
from headrace.api.headers import BehindProxy, with_headers
from headrace.api.listener import bind
from headrace.api.reranking import Reranking
from headrace.protocol.cluster import Answer, Question
from headrace.protocol.encoder_input import EncoderInput
from headrace.protocol.errors import StartupError, UnavailableError
from headrace.protocol.tracing import start_tracing
from headrace.router.calling import RESTART_S, RouterCaller
from headrace.settings import Settings

_PORT_PATIENCE_S = 20
_ENCODER_TIMEOUT_S = 600


class _Listener(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._raylet = os.getppid()

    async def on_tick(self, counter: int) -> bool:
        """Ray ends the workers of a dead raylet, but takes one that nobody has reaped for alive."""
        if os.getppid() != self._raylet:
            os._exit(1)
        return await super().on_tick(counter)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are Ray's


@serve.ingress()
class GatewayActor:
    _listener: _Listener | None = None
    _batch_runner: Runner | None = None

    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        router: DeploymentHandle,
        embedder: DeploymentHandle | None,
        listen: bool,
        reranker: DeploymentHandle | None = None,
        manager: DeploymentHandle | None = None,
        cluster_id: str = "",
    ) -> None:
        await download_for_gateway(settings)
        start_tracing(settings.otlp_traces_endpoint, "gateway")

        gateway = self._gateway = Gateway(settings, RouterCaller(router), cluster_id)
        self._following = asyncio.create_task(gateway.models.follow(), context=contextvars.Context())
        self._reporting = asyncio.create_task(gateway.report_forever(), context=contextvars.Context())
        embeddings = Embeddings(gateway, None if embedder is None else partial(_encode, embedder))
        reranking = None if reranker is None else Reranking(settings, partial(_encode, reranker))
        self._app = create_app(gateway, embeddings, reranking, manager and partial(_manage, manager))
        self._drain = Drain(self._app)
        self._direct = with_headers(self._drain, settings)
        if listen:  # Serve's proxy costs several times what the gateway itself does for each event
            config = uvicorn.Config(
                self._direct,
                http=BoundedProtocol,
                proxy_headers=False,
                lifespan="off",
                log_config=None,
                access_log=False,
                timeout_keep_alive=75,
                ws="none",
            )
            self._listener = _Listener(config)
            serving = self._listener.serve([await _bind_when_free(settings)])
            self._listening = asyncio.create_task(serving, context=contextvars.Context())
        runner = self._batch_runner = self._app.state.batch_runner
        runner.start()
        gc.freeze()

    async def ask(self, question: Question) -> Answer:
        """Any route, for callers that come over Ray."""
        request = httpx.Request(
            question.method, question.url, headers=question.headers, content=question.body
        )
        transport = httpx.ASGITransport(self._direct, raise_app_exceptions=False)
        reply = await transport.handle_async_request(request)
        return Answer(reply.status_code, dict(reply.headers), await reply.aread())

    async def drain(self) -> bool:
        """Refuses new work from now on. True once no stream is open and nobody is reading."""
        self._drain.is_draining = True
        await self._hand_over_batches()
        with suppress(UnavailableError):
            return not ((await self._gateway.state()).router["open"] or self._drain.has_callers)
        return False

    async def _hand_over_batches(self) -> None:
        if self._batch_runner:
            await self._batch_runner.hand_over()

    def __serve_build_asgi_app__(self) -> BehindProxy:
        return BehindProxy(self._app, self._gateway.settings)

    async def __del__(self) -> None:
        """Serve awaits this in a drain. It frees the port at once, and lets open replies finish."""
        await self._hand_over_batches()
        if not self._listener or self._drain.is_draining:  # then they have had their time
            return
        self._listener.should_exit, heard = True, time.monotonic()
        # Without a router the cluster is being deleted, and they never will.
        while not self._listening.done() and time.monotonic() - heard < RESTART_S:
            await asyncio.wait([self._listening], timeout=1)
            with suppress(UnavailableError):
                if not self._listening.done() and await self._gateway.state():
                    heard = time.monotonic()


async def _encode(encoder: DeploymentHandle, inputs: list[EncoderInput]) -> Any:
    """`encoder` is the embedder or the reranker."""
    try:
        async with asyncio.timeout(_ENCODER_TIMEOUT_S):
            rows = await encoder.encode.remote(inputs)
    except (TimeoutError, RayError, RayServeException) as error:
        raise UnavailableError(f"The {encoder.deployment_name} is not answering.") from error
    if isinstance(rows, Exception):
        raise rows
    return rows


async def _manage(manager: DeploymentHandle, method: str, *arguments: Any) -> Any:
    try:
        answer = await manager.call.remote(method, *arguments)
    except (RayError, RayServeException) as error:
        raise UnavailableError(
            "The manager failed. /v1/cluster shows whether the change was made."
        ) from error
    if isinstance(answer, Exception):
        raise answer
    return answer


async def _bind_when_free(settings: Settings) -> socket.socket:
    """In a redeploy, the last gateway may still have the port."""
    for _ in range(5 * _PORT_PATIENCE_S):
        with suppress(StartupError):
            return bind(settings)
        await asyncio.sleep(0.2)
    return bind(settings)
