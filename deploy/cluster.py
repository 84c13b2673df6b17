"""Runs a cluster for as long as a `with` block, through a driver in a child process."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from headrace.api.listener import reserve
from headrace.client import Client
from headrace.deploy import preflight
from headrace.deploy.driver_process import DriverProcess
from headrace.deploy.models import locate_models
from headrace.deploy.redis_server import redis_socket
from headrace.deploy.request_log import locate_request_log
from headrace.protocol.errors import StartupError, UnavailableError
from headrace.settings import Settings


@dataclass(frozen=True, slots=True)
class Cluster:
    url: str
    client: Client
    folder: Path  # logs and sockets; it goes when the cluster stops
    redis_socket: Path | None  # of the embedded Redis
    _driver: DriverProcess

    @property
    def driver(self) -> "subprocess.Popen[bytes]":
        return self._driver.process

    def wait(self, timeout_s: float | None = None) -> None:
        """Returns once it has drained or `headrace stop` has removed it, and raises if it fails."""
        if cause := self._driver.ended.result(timeout_s):
            raise UnavailableError(f"The cluster stopped. {cause}")

    def on_failure(self, report: Callable[[str], None]) -> None:
        """`report` gets the cause, in another thread, once the cluster's processes are gone."""

        def check(ended: Future[str | None]) -> None:
            if cause := ended.result():
                report(cause)

        self._driver.ended.add_done_callback(check)

    def drain(self) -> None:
        """Refuses new requests from now on. `wait` returns when the open ones end, or at the limit."""
        self._driver.order("drain")

    def detach(self) -> None:
        """Leaves the deployment on its Ray cluster when the block ends."""
        self._driver.stop("detach")


@contextmanager
def run_cluster(settings: Settings, progress: Callable[[str], None] = lambda step: None) -> Iterator[Cluster]:
    """Raises StartupError, in one line, if it cannot start. Leaves no process behind either way."""
    with ExitStack() as stack:
        # Or one of Ray's many sockets might get the port before the gateway does, or while it restarts.
        port = stack.enter_context(reserve(settings))
        settings = _prepare(settings.model_copy(update={"port": port}), progress)
        # Not under TMPDIR, which can be too long for the paths of Ray's sockets.
        folder = Path(tempfile.mkdtemp(prefix="headrace-", dir="/tmp"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        driver = DriverProcess(settings, folder)
        stack.callback(driver.stop)
        num_replicas = driver.await_deployment(progress)

        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        url = f"http://[{host}]:{settings.port}" if ":" in host else f"http://{host}:{settings.port}"
        api_key = settings.all_keys[0].get_secret_value() if settings.all_keys else None
        admin_key = settings.admin_key.get_secret_value() if settings.admin_key else None
        client = stack.enter_context(Client(url, api_key=api_key, admin_key=admin_key))
        cluster = Cluster(url, client, folder, None if settings.redis_url else redis_socket(folder), driver)
        _await_replicas(cluster, num_replicas)
        yield cluster


def _prepare(settings: Settings, progress: Callable[[str], None]) -> Settings:
    if settings.request_log:
        settings = settings.model_copy(update={"request_log": locate_request_log(settings.request_log)})
    preflight.check_redis(settings)
    preflight.check_ranks(settings)
    if settings.address:
        preflight.check_ray(settings.address)
    else:
        preflight.check_host_tiers(settings)
    return locate_models(settings, progress)


def _await_replicas(cluster: Cluster, count: int) -> None:
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        with suppress(UnavailableError):
            if len(cluster.client.cluster()["replicas"]) >= count:
                return
        with suppress(TimeoutError):
            cluster.wait(0.05)
    raise StartupError("The replicas started, but their reports do not reach the router through Redis.")
