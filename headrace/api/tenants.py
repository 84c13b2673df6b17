"""API keys. Each is a tenant, with its own streams, context keys and cache."""

import base64
import hmac
import secrets
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from hashlib import blake2b

from starlette.datastructures import Headers
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.api.wire import error_response
from headrace.protocol.errors import AuthenticationError
from headrace.settings import Settings

PROBES = ("/health", "/ready")
# The caller's. It is empty for `api_key`, and where there is no key, so that older records stay theirs.
tenant: ContextVar[str] = ContextVar("tenant", default="")


def scoped(name: str) -> str:
    """A salt or a key, made the caller's own. Nobody knows another's tenant, so nobody can spell it."""
    return f"{tenant.get()} {name}" if tenant.get() else name


def new_stream_id() -> str:
    """96 random bits, and 32 that show whose it is."""
    return _signed(secrets.token_hex(12), tenant.get())


def _signed(start: str, owner: str) -> str:
    return start + blake2b(f"{owner} {start}".encode(), digest_size=4).hexdigest()


class Tenants:
    def __init__(self, settings: Settings) -> None:
        keys = [key.get_secret_value().encode() for key in settings.api_keys]
        self._by_key = {key: blake2b(key, digest_size=16).hexdigest() for key in keys}
        if settings.api_key:
            self._by_key[settings.api_key.get_secret_value().encode()] = ""

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def owns(self, stream_id: str) -> bool:
        if tenant.get():
            return stream_id == _signed(stream_id[:24], tenant.get())
        return not any(stream_id == _signed(stream_id[:24], each) for each in self._by_key.values() if each)

    def find(self, headers: Headers) -> str | None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        key = given.strip().encode() if scheme.lower() == "bearer" else b""
        # The key as a password. A browser that knows it would also send it with another site's requests.
        if scheme.lower() == "basic" and headers.get("sec-fetch-site") in ("same-origin", "none", None):
            with suppress(ValueError):
                key = base64.b64decode(given).partition(b":")[2] if _is_same_origin(headers) else b""
        found = self._owners(key) or self._owners(headers.get("x-api-key", "").strip().encode())
        return found[0] if found else None

    def _owners(self, key: bytes) -> list[str]:
        return [name for each, name in self._by_key.items() if hmac.compare_digest(key, each)]


def _is_same_origin(headers: Headers) -> bool:
    return "origin" not in headers or headers["origin"].partition("://")[2] == headers.get("host")


class RequireKey:
    """Middleware. The `exempt` routes need no key, or check one of their own."""

    def __init__(self, app: ASGIApp, tenants: Tenants, exempt: Sequence[BaseRoute] = ()) -> None:
        self._app, self._tenants, self._exempt = app, tenants, exempt

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in PROBES:
            return await self._app(scope, receive, send)
        if (found := self._tenants.find(Headers(scope=scope))) is not None:
            tenant.set(found)
            return await self._app(scope, receive, send)
        if any(route.matches(scope)[0] == Match.FULL for route in self._exempt):
            return await self._app(scope, receive, send)
        refusal = error_response(AuthenticationError("The API key is missing or wrong."), scope)
        await refusal(scope, receive, send)
