"""The child process that starts Redis and Ray, deploys, and cleans up when its parent says so or dies.

It reads its settings as one line of JSON, and writes lines of JSON to the descriptor in its argument.
"""

import json
import os
import re
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from pydantic import SecretStr

from headrace.deploy.environment import QUIET_RAY
from headrace.deploy.processes import end_session
from headrace.deploy.redis_server import keep_redis_running, redis_socket
from headrace.deploy.resources import check_free, replica_share
from headrace.protocol.cluster import application_name
from headrace.protocol.errors import HeadraceError, StartupError
from headrace.settings import Settings


def main() -> None:
    folder, status = Path.cwd(), open(int(sys.argv[1]), "w", buffering=1)  # noqa: SIM115
    os.set_inheritable(status.fileno(), False)
    settings = Settings(**json.loads(sys.stdin.readline()))
    undo: list[Callable[[], None]] = []

    def tell(**message: str | int) -> None:
        print(json.dumps(message), file=status)

    def clean_up_when_told() -> None:
        leaves_it = sys.stdin.readline() == "detach\n"
        try:
            for step in () if leaves_it else reversed(undo):
                step()
        finally:
            end_session(os.getpid())
            shutil.rmtree(folder, ignore_errors=True)
            os._exit(0)

    cleaner = threading.Thread(target=clean_up_when_told)
    cleaner.start()
    try:
        tell(deployed=_deploy(settings, folder, tell, undo))
        if settings.address:
            _await_deletion(settings)
            tell(deleted="")
    except Exception as error:
        traceback.print_exc()
        tell(error=_one_line(error))
    cleaner.join()


def _deploy(
    settings: Settings, folder: Path, tell: Callable[..., None], undo: list[Callable[[], None]]
) -> int:
    """Returns the number of replicas."""
    if not settings.address:
        os.environ.update(QUIET_RAY | os.environ)
        # Ray and Redis inherit this. When one of them wakes, it then waits for a kernel thread to give
        # way: preempting one in the middle of a task would stall them all.
        with suppress(AttributeError, OSError):  # only Linux has it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    has_own_redis = settings.redis_url is None
    if has_own_redis:
        undo.append(keep_redis_running(folder))
        settings.redis_url = SecretStr(f"unix://{redis_socket(folder)}")

    tell(progress="Connecting to Ray" if settings.address else "Starting Ray")
    import ray
    from ray import serve

    from headrace.client.over_ray import join_ray
    from headrace.deploy.application import build, live_nodes

    name = application_name(settings.namespace)
    if settings.address:
        join_ray(settings.address, log_to_driver=False)
        if has_own_redis and len(live_nodes()) > 1:
            raise StartupError(
                "A Ray cluster of several nodes needs --redis-url, for a Redis that all can reach."
            )
        if name in serve.status().applications:
            raise StartupError(
                f"The cluster already runs the Serve application {name}. "
                "Run `headrace stop`, or choose another --namespace."
            )
        check_free(settings, live_nodes(), ray.available_resources())
        undo.append(lambda: serve.delete(name))
    else:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else None
        ray.init(
            "local",
            num_cpus=cores
            if cores != os.cpu_count()
            else None,  # Ray heeds a container's limit, but no affinity
            num_gpus=0 if version("torch").endswith("+cpu") else None,
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=256 << 20,
        )
    application = build(settings, listen=True)
    tell(progress=f"Loading {settings.model_name}")
    serve.start(proxy_location="Disabled")  # a Serve that is already running stays as it is
    try:
        serve.run(application, name=name, route_prefix=None)
    except RuntimeError as error:  # its own message may only name the deployment
        deployments = serve.status().applications[name].deployments.values()
        failures = [each.message for each in deployments if each.status == "DEPLOY_FAILED"]
        raise RuntimeError(failures[0] if failures else error) from error
    return replica_share(settings, live_nodes()).replicas


def _await_deletion(settings: Settings) -> None:
    from ray import serve

    while application_name(settings.namespace) in serve.status().applications:
        time.sleep(1)


def _one_line(error: Exception) -> str:
    """Serve reports a failed constructor with its whole traceback."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip()
    if isinstance(error, HeadraceError):
        return text
    if found := re.findall(r"StartupError: (.+)", text):
        return str(found[-1])
    return f"The cluster did not start: {text.splitlines()[-1] if text else type(error).__name__}"


if __name__ == "__main__":
    main()
