"""The ASGI app: the routes, their errors and the API key."""

import hmac
import os
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.api.embeddings import Embeddings
from headrace.api.gateway import Gateway
from headrace.api.openai_routes import openai_routes
from headrace.api.stream_routes import stream_routes
from headrace.api.tokenizer_routes import tokenizer_routes
from headrace.api.wire import error_response
from headrace.protocol.errors import AuthenticationError, HeadraceError, UnavailableError

_PROBES = ("/health", "/ready")


def create_app(gateway: Gateway, embeddings: Embeddings) -> FastAPI:
    app = FastAPI(title="Headrace", openapi_url=None)
    app.include_router(openai_routes(gateway, embeddings))
    app.include_router(tokenizer_routes(gateway))
    app.include_router(stream_routes(gateway))
    if gateway.settings.api_key is not None:
        app.add_middleware(_RequireKey, key=gateway.settings.api_key.get_secret_value())

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> dict[str, str]:
        await gateway.store.ping()
        if not (await gateway.state()).replicas:
            raise UnavailableError("No replica is ready.")
        return {"status": "ready"}

    @app.get("/v1/cluster")
    async def cluster() -> dict[str, Any]:
        state = asdict(await gateway.state())
        model = {"name": gateway.settings.model_name, **(state["model"] or {})}
        own = {"gateway": {"pid": os.getpid()}, "namespace": gateway.settings.namespace}
        return state | {"model": model} | own

    @app.exception_handler(HeadraceError)
    async def refuse(http: Request, error: HeadraceError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(http: Request, error: HTTPException) -> Response:
        response = error_response(_RouteError(error, http))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(ClientDisconnect)
    async def ignore(http: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)

    return app


class _RouteError(HeadraceError):
    def __init__(self, error: HTTPException, http: Request) -> None:
        code = error.detail.lower().replace(" ", "_")
        super().__init__(f"{error.detail}: {http.method} {http.scope['path'][:200]}", code=code)
        self.status = error.status_code


class _RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in _PROBES:
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode(), self._key):
                app = error_response(AuthenticationError("The API key is missing or wrong."))
        await app(scope, receive, send)
