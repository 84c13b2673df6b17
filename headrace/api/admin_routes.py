"""The routes that change what everyone is served. They need the admin key; the manager does their work."""

import hmac
import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from pydantic import ValidationError

from headrace.api.bodies import parse_body, read_body
from headrace.api.gateway import Gateway
from headrace.api.uploads import current_upload
from headrace.api.wire import json_response
from headrace.protocol import admin
from headrace.protocol.errors import AuthenticationError, ForbiddenError, InvalidRequestError
from headrace.protocol.fields import Body, explain

_PIECE_BYTES = 4 << 20

Call = Callable[..., Awaitable[Any]]  # a method of the manager, by its name
Options = TypeVar("Options", bound=Body)


def admin_routes(gateway: Gateway, call_manager: Call | None) -> APIRouter:
    async def require_admin_key(http: Request) -> None:
        if not (gateway.settings.admin_key and call_manager):
            raise ForbiddenError("This route needs a cluster that was started with --admin-key.")
        scheme, _, given = http.headers.get("authorization", "").partition(" ")
        expected = gateway.settings.admin_key.get_secret_value().encode()
        if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), expected):
            return
        if gateway.tenants.find(http.headers) is not None:
            raise ForbiddenError("This route needs the admin key, and was given an API key.")
        raise AuthenticationError("The admin key is missing or wrong.", code="invalid_admin_key")

    async def change(message: str, method: str, *arguments: Any) -> Response:
        assert call_manager
        return json_response(
            {"success": True, "message": message} | (await call_manager(method, *arguments) or {})
        )

    routes = APIRouter(dependencies=[Depends(require_admin_key)], tags=["admin"])

    @routes.post("/v1/load_lora_adapter")
    async def load_adapter(http: Request) -> Response:
        request, _ = await read_body(http, admin.LoadAdapter)
        base, replaces = request.model or request.base_model_name, bool(request.load_inplace)
        return await change(
            "The adapter is loaded.", "load_adapter", request.lora_name, request.lora_path, base, replaces
        )

    @routes.post("/v1/unload_lora_adapter")
    async def unload_adapter(http: Request) -> Response:
        request, _ = await read_body(http, admin.UnloadAdapter)
        return await change("The adapter is unloaded.", "unload_adapter", request.lora_name)

    @routes.post("/update_weights_from_disk")
    async def update_from_disk(http: Request) -> Response:
        request, _ = await read_body(http, admin.UpdateFromDisk)
        arguments = request.model, request.model_path, request.weight_version
        return await change("The weights are updated.", "update_from_disk", *arguments)

    @routes.post("/v1/weight_uploads")
    async def open_upload() -> Response:
        assert call_manager
        return json_response({"upload": await call_manager("open_upload")})

    @routes.post("/v1/weight_uploads/{upload}/{shard}")
    async def upload_shard(upload: str, shard: str) -> Response:
        assert call_manager
        if not re.fullmatch("[0-9]{1,9}", shard):
            raise InvalidRequestError("A shard has a number, from 0 on.", "shard")
        size = 0
        async for piece in current_upload.get().pieces(_PIECE_BYTES):
            await call_manager("add_piece", upload, int(shard), size, piece)
            size += len(piece)
        return json_response({"size": size})

    @routes.post("/update_weights_from_upload")
    async def update_from_upload(http: Request) -> Response:
        request, _ = await read_body(http, admin.UpdateFromUpload)
        arguments = request.model, request.upload, request.sizes, request.weight_version
        return await change("The weights are updated.", "update_from_upload", *arguments)

    @routes.post("/sleep")
    async def sleep(http: Request) -> Response:
        request = await _read_options(http, admin.Sleep)
        return await change(
            "It is asleep.", "sleep", request.model, request.level or 1, request.mode == "abort"
        )

    @routes.post("/wake_up")
    async def wake(http: Request) -> Response:
        return await change("It is awake.", "wake", (await _read_options(http, admin.Wake)).model)

    @routes.get("/is_sleeping")
    async def is_sleeping(http: Request) -> Response:
        served = await gateway.models.find(http.query_params.get("model"))
        return json_response({"is_sleeping": served.record.state == "asleep"})

    @routes.post("/v1/models")
    async def add_model(http: Request) -> Response:
        request, _ = await read_body(http, admin.AddModel)
        return await change("The model is added.", "add_model", request.model_dump(exclude_none=True))

    @routes.delete("/v1/models/{model:path}")
    async def remove_model(http: Request, model: str) -> Response:
        request = await _read_options(http, admin.RemoveModel)
        return await change("The model is removed.", "remove_model", model, request.mode == "abort")

    return routes


async def _read_options(http: Request, kind: type[Options]) -> Options:
    """From the query, as vLLM takes them, or from a body."""
    body = await current_upload.get().read(0) if http.method == "POST" else b""
    stated = parse_body(body, kind).model_dump(exclude_none=True) if body.strip() else {}
    try:
        return kind.model_validate(dict(http.query_params) | stated)
    except ValidationError as error:
        raise InvalidRequestError(*explain(error, "The query")) from None
