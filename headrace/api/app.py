"""The ASGI app: the routes, their errors and the API key."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from headrace.api.admin_routes import Call, admin_routes
from headrace.api.anthropic.routes import anthropic_routes
from headrace.api.batches.batch_routes import batch_routes
from headrace.api.batches.file_routes import file_routes
from headrace.api.batches.runner import Runner
from headrace.api.catalog import Catalog, model_routes
from headrace.api.console_routes import page_routes, sign_in_routes
from headrace.api.embeddings import Embeddings
from headrace.api.gateway import Gateway
from headrace.api.metrics import scrape
from headrace.api.observer import ObserveRequests
from headrace.api.openai_routes import openai_routes
from headrace.api.openapi import describe
from headrace.api.overview import overview
from headrace.api.reranking import Reranking, rerank_routes
from headrace.api.responses.routes import response_routes
from headrace.api.shortcut import Shortcut, post_routes
from headrace.api.stream_routes import stream_routes
from headrace.api.tenants import RequireKey
from headrace.api.tokenizer_routes import tokenizer_routes
from headrace.api.uploads import BudgetUploads
from headrace.api.wire import error_response
from headrace.protocol.errors import HeadraceError, UnavailableError
from headrace.protocol.registry import MAIN_MODEL


def create_app(
    gateway: Gateway,
    embeddings: Embeddings,
    reranking: Reranking | None = None,
    call_manager: Call | None = None,
) -> FastAPI:
    app = FastAPI(title="Headrace", openapi_url=None)
    catalog = Catalog(gateway, embeddings.embedder, reranking)
    routers = (
        openai_routes(gateway, embeddings),
        response_routes(gateway),
        anthropic_routes(gateway),
        rerank_routes(reranking),
        model_routes(catalog),
        tokenizer_routes(gateway, catalog),
        stream_routes(gateway),
    )
    runner = app.state.batch_runner = Runner(gateway.settings, gateway.store.redis, routers, gateway.places)
    admin = admin_routes(gateway, call_manager)  # not a shortcut, which would skip its check of the key
    for router in (*routers, admin, file_routes(runner.files, gateway.settings), batch_routes(runner)):
        app.include_router(router)
    page = page_routes()
    app.include_router(page)
    app.include_router(sign_in_routes())
    app.add_middleware(Shortcut, routers=routers, handlers=app.exception_handlers)
    app.add_middleware(BudgetUploads, size=gateway.settings.request_memory_mib << 20)
    if gateway.tenants:
        app.add_middleware(RequireKey, tenants=gateway.tenants, exempt=[*admin.routes, *page.routes])
    app.add_middleware(ObserveRequests, gateway.tally, gateway.settings.request_log, post_routes(routers))

    @app.get("/openapi.json", include_in_schema=False)
    def openapi() -> dict[str, Any]:
        return describe(app)

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(await scrape(gateway), media_type="text/plain; version=0.0.4")

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> dict[str, str]:
        await gateway.store.ping()
        records, state = await gateway.models.records(), await gateway.state()
        may_have_none = gateway.settings.scales_to_zero or records[MAIN_MODEL].state == "asleep"
        is_resting = any(each.role == "decode" for each in state.resting)  # it still needs its admin routes
        if not (state.replicas or is_resting or may_have_none):
            raise UnavailableError("No replica is ready.")
        return {"status": "ready"}

    @app.get("/v1/cluster")
    async def cluster() -> dict[str, Any]:
        return await overview(gateway)

    @app.exception_handler(HeadraceError)
    async def refuse(http: Request, error: HeadraceError) -> Response:
        return error_response(error, http.scope)

    @app.exception_handler(HTTPException)
    async def refuse_route(http: Request, error: HTTPException) -> Response:
        response = error_response(_RouteError(error, http), http.scope)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(500)  # by status, so that the error still goes on to the log
    async def fail(http: Request, error: Exception) -> Response:
        return error_response(HeadraceError("The server failed. Its log has the cause."), http.scope)

    @app.exception_handler(ClientDisconnect)
    async def ignore(http: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)

    return app


class _RouteError(HeadraceError):
    def __init__(self, error: HTTPException, http: Request) -> None:
        code = error.detail.lower().replace(" ", "_")
        super().__init__(f"{error.detail}: {http.method} {http.scope['path'][:200]}", code=code)
        self.status = error.status_code
