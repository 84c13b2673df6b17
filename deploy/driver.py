"""The child process that starts Redis and Ray, deploys, and cleans up when its parent says so or dies.

It reads its settings as one line of JSON, and then orders: `drain`, and `stop` or `detach`.
It writes lines of JSON to the descriptor in its first argument. The second is its parent's working directory.
"""

import json
import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import IO, TYPE_CHECKING

from pydantic import SecretStr

from headrace.deploy.environment import QUIET_RAY
from headrace.deploy.processes import end_session
from headrace.deploy.redis_server import keep_redis_running, redis_socket
from headrace.deploy.resources import check_free, live_nodes, plan_shares
from headrace.ops.scheduling import give_way_to_kernels
from headrace.protocol.cluster import application_name
from headrace.protocol.errors import HeadraceError, StartupError
from headrace.settings import Settings

if TYPE_CHECKING:
    from headrace.deploy.liveness import RayWatch


class Driver:
    def __init__(self, settings: Settings, folder: Path, status: IO[str], directory: Path) -> None:
        self._settings, self._folder, self._status, self._directory = settings, folder, status, directory
        self._name = application_name(settings.namespace)
        self._undo: list[Callable[[], object]] = []
        self._told_to_drain, self._telling = threading.Event(), threading.Lock()
        self._watch: RayWatch | None = None

    def run(self) -> None:
        listener = threading.Thread(target=self._obey)
        listener.start()
        try:
            self._start_redis_and_ray()
            self._tell(deployed=self._deploy())
            self._await_the_end()
        except BaseException as error:
            traceback.print_exc()
            self._tell(error=(self._watch and self._watch.cause()) or _explain(error))
        listener.join()

    def _tell(self, **message: str | int) -> None:
        with self._telling:
            print(json.dumps(message), file=self._status)

    def _obey(self) -> None:
        """The exit status says whether all was undone."""
        while (order := sys.stdin.readline()) == "drain\n":
            self._told_to_drain.set()
        is_clean = False
        try:
            for step in () if order == "detach\n" else reversed(self._undo):
                step()
            is_clean = True
        finally:
            end_session(os.getpid())
            shutil.rmtree(self._folder, ignore_errors=True)
            os._exit(0 if is_clean else 1)

    def _start_redis_and_ray(self) -> None:
        settings = self._settings
        if not settings.address:
            os.environ.update(QUIET_RAY | os.environ)
            give_way_to_kernels()  # Ray and Redis inherit this
        has_own_redis = settings.redis_url is None
        if has_own_redis:
            self._undo.append(keep_redis_running(self._folder))
            settings.redis_url = SecretStr(f"unix://{redis_socket(self._folder)}")

        self._tell(progress="Connecting to Ray" if settings.address else "Starting Ray")
        if settings.address:
            _join_ray(settings, has_own_redis)
        else:
            _start_ray(settings)
        from headrace.deploy.liveness import RayWatch

        self._watch = RayWatch(lambda cause: self._tell(error=cause))

    def _deploy(self) -> int:
        """Returns the number of replicas."""
        from headrace.deploy.application import build
        from headrace.deploy.removal import delete_application
        from headrace.deploy.rollout import roll_out

        application = build(self._settings, listen=True, directory=self._directory)
        if self._settings.address:
            self._undo.append(lambda: delete_application(self._name))
        self._tell(deploying=f"Loading {self._settings.model_name}")
        roll_out(application, self._name)
        num_prefillers = sum(each.prefill_replicas for each in self._settings.all_models())
        return num_prefillers + sum(share.replicas for share in plan_shares(self._settings, live_nodes()))

    def _await_the_end(self) -> None:
        from ray import serve

        from headrace.deploy.rollout import drain

        while not self._told_to_drain.wait(1):
            if self._settings.address and self._name not in serve.status().applications:
                return self._tell(ended="deleted")
        drain(self._name, self._settings.shutdown_timeout)
        self._tell(ended="drained")


def _start_ray(settings: Settings) -> None:
    import ray

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else None
    ray.init(
        "local",
        num_cpus=cores if cores != os.cpu_count() else None,  # Ray heeds a container's limit, but no affinity
        num_gpus=0 if version("torch").endswith("+cpu") else None,
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=None if settings.has_manager else 256 << 20,  # a manager keeps weights there
    )
    if settings.models:
        check_free(settings, live_nodes(), ray.cluster_resources())


def _join_ray(settings: Settings, has_own_redis: bool) -> None:
    import ray
    from ray import serve

    from headrace.client.over_ray import join_ray

    assert settings.address
    join_ray(settings.address, log_to_driver=False)
    if has_own_redis and len(live_nodes()) > 1:
        raise StartupError(
            "A Ray cluster of several nodes needs --redis-url, for a Redis that all can reach."
        )
    if (name := application_name(settings.namespace)) in serve.status().applications:
        raise StartupError(
            f"The cluster already runs the Serve application {name}. "
            "Run `headrace stop`, or choose another --namespace."
        )
    check_free(settings, live_nodes(), ray.available_resources())


def _explain(error: BaseException) -> str:
    if isinstance(error, HeadraceError):
        return error.message
    if isinstance(error, SystemExit | KeyboardInterrupt):  # Ray turns SIGTERM into the first
        return f"Its driver (pid {os.getpid()}) was ended by a signal."
    lines = str(error).strip().splitlines()
    return f"Its driver failed: {lines[-1] if lines else type(error).__name__}"


def main() -> None:
    status = open(int(sys.argv[1]), "w", buffering=1)  # noqa: SIM115
    os.set_inheritable(status.fileno(), False)
    Driver(Settings(**json.loads(sys.stdin.readline())), Path.cwd(), status, Path(sys.argv[2])).run()


if __name__ == "__main__":
    main()
