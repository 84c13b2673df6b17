import os
import signal
import tempfile
from pathlib import Path

import redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from headrace.deploy.redis_server import keep_redis_running, redis_socket


def test_the_embedded_redis_comes_back_with_its_data():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        stop = keep_redis_running(Path(folder))
        client = redis.Redis(
            unix_socket_path=str(redis_socket(Path(folder))), retry=Retry(ConstantBackoff(0.1), 200)
        )
        client.set("key", "kept")
        first = client.info()["process_id"]
        os.kill(first, signal.SIGKILL)
        while (pid := client.info()["process_id"]) == first:
            pass
        value = client.get("key")
        stop()
        os.kill(pid, signal.SIGKILL)
    assert value == b"kept"
