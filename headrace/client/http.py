"""The native routes, from the caller's side."""

import asyncio
import base64
import ipaddress
import json
import secrets
import time
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import httpx

from headrace.client.patience import PATIENCE_S, Patience
from headrace.client.requests import conversation
from headrace.protocol.errors import InvalidRequestError, UnavailableError, error_for_status
from headrace.protocol.events import Event, is_last

if TYPE_CHECKING:
    from headrace.client.over_ray import RayCarrier

_REPLY_S = 60
_CHANGE_S = 3600  # for an admin route, which may download a model or wait for long streams
_BODY_PIECE_BYTES = 1 << 20
_PATIENCE_S = 60  # for a cluster that has answered before to be reachable again
_FIRST_PATIENCE_S = 15
_CANCEL_PATIENCE_S = 15
_DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)


def is_loopback(url: str) -> bool:
    host = httpx.URL(url).host
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class HttpTransport:
    """A `carrier` takes the requests there in place of a TCP connection."""

    def __init__(
        self, address: str, api_key: str | None, carrier: "RayCarrier | None", admin_key: str | None = None
    ) -> None:
        if not all(key.isascii() and key.isprintable() for key in (api_key, admin_key) if key):
            raise InvalidRequestError("An API key is printable ASCII.")
        self._address, self.patience_s = address, _FIRST_PATIENCE_S
        self._has_answered, self._carrier = False, carrier
        self._admin_headers = {"authorization": f"Bearer {admin_key.strip()}"} if admin_key else {}
        self._http = httpx.AsyncClient(
            base_url="http://gateway" if carrier else _base_url(address),
            transport=carrier,
            headers={"authorization": f"Bearer {api_key.strip()}"} if api_key else {},
            timeout=httpx.Timeout(_REPLY_S, connect=5),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=30),
            trust_env=not (carrier or is_loopback(address)),  # a proxy cannot reach this machine's loopback
        )

    def patience(self, seconds: float = PATIENCE_S) -> Patience:
        return Patience(lambda: self._has_answered, seconds)

    async def submit(self, request: dict[str, Any]) -> list[str]:
        """Submits again, under the same idempotency key, if the connection drops before the answer."""
        key = request.get("idempotency_key") or secrets.token_hex(16)
        request = request | {"idempotency_key": key, "messages": conversation(request.get("messages"))}
        deadline = None
        while True:
            try:
                return list((await self.post("/v1/streams", request))["streams"])
            except UnavailableError as error:
                if deadline is None and isinstance(error.__cause__, _DROPPED):
                    deadline = time.monotonic() + self.patience_s
                if deadline is None or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.2)

    async def release(self, context_key: str) -> None:
        # Dots too, or the key ".." would be taken for a step up.
        await self._call("DELETE", f"/v1/contexts/{quote(context_key, safe='').replace('.', '%2E')}")

    async def post(self, path: str, request: dict[str, Any], patience_s: float = _REPLY_S) -> dict[str, Any]:
        return await self._call("POST", path, _as_json(request), patience_s)

    async def as_admin(self, method: str, path: str, request: dict[str, Any] | None = None) -> dict[str, Any]:
        return await self._call(method, path, request and _as_json(request), _CHANGE_S, self._admin_headers)

    async def upload(self, upload: str, shard: int, content: bytes) -> None:
        """Over Ray, it goes straight into the object store."""
        if self._carrier:
            return await self._carrier.upload(upload, shard, content)
        headers = self._admin_headers | {"content-type": "application/octet-stream"}
        await self._call(
            "POST", f"/v1/weight_uploads/{upload}/{shard}", _in_pieces(content), _CHANGE_S, headers
        )

    async def cancel(self, stream_id: str) -> None:
        """Tries again after a 503, or the stream would run on."""
        await self.patience(_CANCEL_PATIENCE_S).call(lambda: self._call("DELETE", _path(stream_id)))

    async def get(self, path: str) -> dict[str, Any]:
        return await self._call("GET", path)

    async def events(self, stream_id: str, after: int) -> AsyncGenerator[Event, None]:
        """Connects again, from the last event, when the connection drops."""
        failing_since = last = None
        while last is None:
            try:
                async with self._http.stream(
                    "GET", f"{_path(stream_id)}/events", params={"after": after}
                ) as reply:
                    await self._check(reply)
                    async for line in reply.aiter_lines():
                        if line.startswith("data:"):
                            event = json.loads(line[5:])
                            if event.get("resumable"):
                                raise UnavailableError(event["message"])
                            after, failing_since = event["seq"], None
                            if is_last(event):
                                last = event  # held until the reply is read out, which keeps the connection
                            else:
                                yield event
                break
            except (httpx.TransportError, UnavailableError) as error:
                failing_since = failing_since or time.monotonic()
                if time.monotonic() - failing_since > self.patience_s:
                    raise self._unreachable(error) from error
                await asyncio.sleep(0.2)
        if last:
            yield last

    async def close(self) -> None:
        await self._http.aclose()

    async def _call(
        self,
        method: str,
        path: str,
        body: Any = None,
        patience_s: float = _REPLY_S,
        headers: dict[str, str] | None = None,
    ) -> dict[str, Any]:
        try:
            reply = await self._http.request(
                method,
                path,
                content=body,
                headers={"content-type": "application/json"} | (headers or {}),
                timeout=httpx.Timeout(patience_s, connect=5),
            )
        except httpx.TransportError as error:
            raise self._unreachable(error) from error
        await self._check(reply)
        content: dict[str, Any] = reply.json()
        return content

    async def _check(self, reply: httpx.Response) -> None:
        self._has_answered = True
        if reply.is_success and reply.headers.get("content-type", "").startswith(
            ("application/json", "text/event")
        ):
            self.patience_s = _PATIENCE_S
            return
        kind = error_for_status(reply.status_code)
        try:
            error = json.loads(await reply.aread())["error"]
            raise kind(error["message"], error["param"], error["code"])
        except (ValueError, KeyError, TypeError):
            raise kind(
                f"{self._address} answered HTTP {reply.status_code}, but not as Headrace does."
            ) from None

    def _unreachable(self, error: Exception) -> UnavailableError:
        code = "not_listening" if isinstance(error, httpx.ConnectError) else None
        return UnavailableError(
            f"Cannot reach {self._address}: {str(error) or type(error).__name__}", code=code
        )


def _base_url(address: str) -> str:
    try:
        url = httpx.URL(address)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        message = f"The address must be http://HOST:PORT, ray://HOST:PORT or auto, not {address!r}."
        raise InvalidRequestError(message)
    return address.rstrip("/").removesuffix("/v1")


def _as_json(request: dict[str, Any]) -> str:
    try:
        return json.dumps(request, allow_nan=False, default=_as_data_url)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"The request cannot be written as JSON: {error}") from None


async def _in_pieces(content: bytes) -> AsyncGenerator[bytes, None]:
    """Given it whole, httpx would copy what is left after each write."""
    for start in range(0, len(content), _BODY_PIECE_BYTES):
        yield content[start : start + _BODY_PIECE_BYTES]


def _as_data_url(value: Any) -> str:
    """Bytes stand for an image, wherever its URL could."""
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"it holds a {type(value).__name__}")
    return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"


def _path(stream_id: str) -> str:
    return f"/v1/streams/{quote(stream_id, safe='')}"
