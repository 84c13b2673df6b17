"""Runs a cluster for as long as a `with` block, through a driver in a child process."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pydantic import SecretStr

from headrace.api.listener import bind
from headrace.client import Client
from headrace.deploy import preflight
from headrace.deploy.environment import private_ray_environment
from headrace.deploy.models import locate_models
from headrace.deploy.processes import end_session
from headrace.deploy.redis_server import redis_socket
from headrace.protocol.errors import StartupError, UnavailableError
from headrace.settings import Settings


@dataclass(frozen=True, slots=True)
class Cluster:
    url: str
    client: Client
    folder: Path  # logs and sockets; it goes when the cluster stops
    redis_socket: Path | None  # of the embedded Redis
    driver: "subprocess.Popen[bytes]"
    status: IO[str]

    def wait(self) -> None:
        """Returns if `headrace stop` removes it, and raises if it ends in any other way."""
        if "deleted" not in (message := json.loads(self.status.readline() or "{}")):
            raise UnavailableError(f"The cluster stopped: {message.get('error') or _last_words(self.folder)}")

    def detach(self) -> None:
        """Leaves the deployment on its Ray cluster when the block ends."""
        self.driver.communicate(b"detach\n")


@contextmanager
def run_cluster(settings: Settings, progress: Callable[[str], None] = lambda step: None) -> Iterator[Cluster]:
    """Raises StartupError, in one line, if it cannot start. Leaves no process behind either way."""
    with ExitStack() as stack:
        # Or one of Ray's many sockets might get the port before the gateway does, or while it restarts.
        port = stack.enter_context(bind(settings, listen=False)).getsockname()[1]
        settings = _prepare(settings.model_copy(update={"port": port}), progress)
        # Not under TMPDIR, which can be too long for the paths of Ray's sockets.
        folder = Path(tempfile.mkdtemp(prefix="headrace-", dir="/tmp"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        driver, status = stack.enter_context(_run_driver(settings, folder))
        for message in map(json.loads, status):
            if "error" in message:
                raise StartupError(message["error"])
            if "deployed" in message:
                break
            progress(message["progress"])
        else:
            raise StartupError(f"The cluster did not start: {_last_words(folder)}")

        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        url = f"http://[{host}]:{settings.port}" if ":" in host else f"http://{host}:{settings.port}"
        client = stack.enter_context(
            Client(url, api_key=_reveal(settings.all_keys[0]) if settings.all_keys else None)
        )
        _await_replicas(client, message["deployed"])
        yield Cluster(
            url, client, folder, None if settings.redis_url else redis_socket(folder), driver, status
        )


def _last_words(folder: Path) -> str:
    log = folder / "driver.log"
    lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
    return lines[-1] if lines else "its driver was killed."


def _prepare(settings: Settings, progress: Callable[[str], None]) -> Settings:
    preflight.check_redis(settings)
    preflight.check_ranks(settings)
    if settings.address:
        preflight.check_ray(settings.address)
    return locate_models(settings, progress)


@contextmanager
def _run_driver(settings: Settings, folder: Path) -> Iterator[tuple["subprocess.Popen[bytes]", IO[str]]]:
    inherited = dict(os.environ) if settings.address else private_ray_environment(folder)
    environment = {
        name: value for name, value in inherited.items() if not name.upper().startswith("HEADRACE_")
    }
    if paths := environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    reading, writing = os.pipe()
    with open(reading) as status:
        with open(writing, "w"), (folder / "driver.log").open("w") as log:
            driver = subprocess.Popen(
                [sys.executable, "-P", "-m", "headrace.deploy.driver", str(writing)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                cwd=folder,
                env=environment,
                pass_fds=[writing],
                start_new_session=True,  # Ctrl-C reaches only us, and the session marks what to end
            )
        assert driver.stdin is not None
        try:
            driver.stdin.write(json.dumps(settings.model_dump(), default=_reveal).encode() + b"\n")
            yield driver, status
        finally:
            try:
                with suppress(OSError, subprocess.TimeoutExpired):
                    if driver.poll() is None:
                        driver.communicate(b"stop\n", timeout=60)
            finally:
                end_session(driver.pid)
                driver.wait()


def _reveal(secret: SecretStr) -> str:
    return secret.get_secret_value()


def _await_replicas(client: Client, count: int) -> None:
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        with suppress(UnavailableError):
            if len(client.cluster()["replicas"]) >= count:
                return
        time.sleep(0.05)
    raise StartupError("The replicas started, but their reports do not reach the router through Redis.")
