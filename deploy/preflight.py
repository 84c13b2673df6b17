"""Finds the usual mistakes before Ray starts, so that each is one line within seconds."""

import socket
from urllib.parse import urlsplit

import redis

from headrace.deploy.redis_server import find_redis
from headrace.protocol.errors import StartupError
from headrace.settings import Settings


def check_ranks(settings: Settings) -> None:
    if settings.tensor_parallel > 1 and (settings.quantize or settings.backend in ("cpu", "transformers")):
        raise StartupError("--tensor-parallel needs the cuda or the reference back end, without --quantize.")


def check_redis(settings: Settings) -> None:
    if settings.redis_url is None:
        find_redis()
        return
    url = settings.redis_url.get_secret_value()
    try:
        client = redis.Redis.from_url(url, protocol=2, socket_connect_timeout=3, socket_timeout=3)
        with client:
            client.eval("return 1", 0)
    except (ValueError, TypeError):  # their messages may quote a piece of the password
        raise StartupError(
            "--redis-url must look like redis://[:PASSWORD@]HOST:PORT, rediss://… or unix://…."
        ) from None
    except redis.RedisError as error:
        parts = urlsplit(url)
        raise StartupError(
            f"Cannot use Redis at {parts.netloc.rpartition('@')[2] or parts.path}: {error}"
        ) from None


def check_ray(address: str) -> None:
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal():
        raise StartupError(
            "--address must be 'auto' or the head's HOST:PORT; run `headrace serve` on one of its nodes."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=3).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise StartupError(f"Cannot reach Ray at {address}: {error}") from None
