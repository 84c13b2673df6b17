"""The gateway as a Serve deployment: Serve's ingress, and if asked a listener of its own."""

import asyncio
import contextvars
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from headrace.api.app import create_app
from headrace.api.embeddings import Embeddings
from headrace.api.gateway import Gateway
from headrace.api.listener import bind
from headrace.protocol.errors import UnavailableError
from headrace.settings import Settings

_ROUTER_TIMEOUT_S = 30
_EMBEDDER_TIMEOUT_S = 600


class _Listener(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are Ray's


@serve.ingress()
class GatewayActor:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, router: DeploymentHandle, embedder: DeploymentHandle | None, listen: bool
    ) -> None:
        methods = {name: router.options(method_name=name) for name in ("submit", "withdraw", "state")}

        async def call_router(method: str, *arguments: Any) -> Any:
            try:
                async with asyncio.timeout(_ROUTER_TIMEOUT_S if method == "submit" else 3):
                    return await methods[method].remote(*arguments)
            except (TimeoutError, RayError, RayServeException) as error:
                raise UnavailableError("The router is not answering.") from error

        async def embed(inputs: list[list[int]]) -> Any:
            assert embedder is not None
            try:
                async with asyncio.timeout(_EMBEDDER_TIMEOUT_S):
                    vectors = await embedder.embed.remote(inputs)
            except (TimeoutError, RayError, RayServeException) as error:
                raise UnavailableError("The embedder is not answering.") from error
            if isinstance(vectors, Exception):
                raise vectors
            return vectors

        gateway = Gateway(settings, call_router)
        self._app = create_app(gateway, Embeddings(gateway, None if embedder is None else embed))
        if listen:  # Serve's proxy costs several times what the gateway itself does for each event
            config = uvicorn.Config(
                self._app, lifespan="off", log_config=None, access_log=False, timeout_keep_alive=75, ws="none"
            )
            serving = _Listener(config).serve([bind(settings)])
            self._listening = asyncio.create_task(serving, context=contextvars.Context())
        gc.freeze()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app
