"""Finds the usual mistakes before Ray starts, so that each is one line within seconds."""

import logging
import socket

import redis

from headrace.deploy.redis_server import find_redis
from headrace.ops.memory import host_bytes
from headrace.protocol.errors import StartupError
from headrace.settings import Settings
from headrace.streams.fitness import UnfitError, check_fitness
from headrace.streams.topology import URL_FORMS

logger = logging.getLogger(__name__)


def check_ranks(settings: Settings) -> None:
    if any(
        each.tensor_parallel > 1 and each.backend in ("cpu", "transformers") for each in settings.all_models()
    ):
        raise StartupError("--tensor-parallel needs the cuda or the reference back end.")


def check_host_tiers(settings: Settings) -> None:
    """Of an embedded cluster, whose replicas all share this machine."""
    num_gib = sum(
        each.kv_offloading_size * ((each.max_replicas or each.least_replicas) + each.prefill_replicas)
        for each in settings.all_models()
    )
    if num_gib > (limit := host_bytes() / 2**30):
        raise StartupError(
            f"--kv-offloading-size is for each replica. That makes {num_gib:g} GiB, "
            f"and this machine has {limit:.1f}."
        )


def check_redis(settings: Settings, may_be_away: bool = False) -> None:
    """With `may_be_away`, a Redis that does not answer passes, since it may be starting as well."""
    if settings.redis_url is None:
        find_redis()
        return
    try:
        check_fitness(settings.keyspace())
    except (ValueError, TypeError):  # their messages may quote a piece of the password
        raise StartupError(f"--redis-url must look like {URL_FORMS}.") from None
    except (redis.RedisError, UnfitError) as error:
        url = settings.redis_url.get_secret_value().partition("?")[0]
        message = f"Cannot use Redis at {url.partition('://')[2].rpartition('@')[2]}: {error}"
        is_away = isinstance(error, redis.ConnectionError | redis.TimeoutError)
        if not (may_be_away and is_away) or isinstance(error, redis.AuthenticationError):
            raise StartupError(message) from None
        logger.warning("%s Its settings have not been checked.", message)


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
