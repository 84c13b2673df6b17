"""Serves the console, whose files are in `console/`."""

import base64
import hashlib
import re
from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response

from headrace.api.tenants import tenant

_FOLDER = files("headrace.api") / "console"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


def page_routes() -> APIRouter:
    """They hold no data, and need no key: the page asks for it."""
    routes = APIRouter(include_in_schema=False)
    headers = {
        "content-security-policy": _security_policy((_FOLDER / "index.html").read_text("utf-8")),
        "x-content-type-options": "nosniff",
        "cache-control": "no-cache",  # or an upgrade could leave a browser with files of two versions
    }

    def serving(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
        async def serve() -> Response:
            return Response((_FOLDER / name).read_bytes(), media_type=media_type, headers=headers)

        return serve

    for file in _FOLDER.iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/console/{file.name}"
            routes.add_api_route(path, serving(file.name, media_type))
    return routes


def sign_in_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    @routes.get("/console/tenant")
    async def get_tenant() -> dict[str, str]:
        """Checks a key without the router or Redis. The page keeps each tenant's conversations apart."""
        return {"tenant": tenant.get()[:8]}  # as in the request log. The whole name is a secret

    return routes


def _security_policy(page: str) -> str:
    """Allows the gateway's own files, and by its hash the one inline script that loads them."""
    (script,) = re.findall("<script>(.*?)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'self' 'sha256-{digest}'; style-src 'self'; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
