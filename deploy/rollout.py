"""Starts the Serve application from the driver, and drains it."""

import time
from contextlib import suppress

from ray import serve
from ray.serve import Application
from ray.serve.exceptions import RayServeException

from headrace.protocol.errors import StartupError
from headrace.protocol.tracebacks import own_error, without_colours

_STARTS_PER_REPLICA = 3  # as Serve allows, but it stops counting once any replica runs
_FAILED_START = "A replica failed to start"


def roll_out(application: Application, name: str) -> None:
    """Serve starts a replica again after a crash. A StartupError would only come again, so that ends it."""
    serve.start(proxy_location="Disabled")  # a Serve that is already running stays as it is
    serve.run_many(
        [serve.RunTarget(application, name, route_prefix=None)], wait_for_applications_running=False
    )
    failures: dict[str, set[str]] = {}
    while (status := serve.status().applications.get(name)) and status.status != "RUNNING":
        for part, deployment in status.deployments.items():
            message = deployment.message
            if message.startswith(_FAILED_START):
                failures.setdefault(part, set()).add(message)  # each has its process's id
            most_failures = _STARTS_PER_REPLICA * max(sum(deployment.replica_states.values()), 1)
            has_given_up = deployment.status == "DEPLOY_FAILED" or len(failures.get(part, ())) > most_failures
            if has_given_up or own_error(message):
                raise StartupError(one_line(message))
        if status.status == "DEPLOY_FAILED":
            raise StartupError(one_line(status.message))
        time.sleep(0.2)
    if status is None:
        raise StartupError(f"The Serve application {name} was deleted while it started.")


def drain(name: str, limit_s: float) -> None:
    """Has every gateway refuse new work, and returns once none has any left, or at the limit."""
    deadline = time.monotonic() + limit_s
    gateways = serve.get_app_handle(name)
    while (left_s := deadline - time.monotonic()) > 0:
        with suppress(RayServeException, TimeoutError):  # asked again, since one may be starting anew
            answers = gateways.broadcast("drain").results(timeout_s=left_s, return_exceptions=True)
            if all(answer is True for answer in answers):
                return
        time.sleep(0.2)


def one_line(text: str) -> str:
    """Serve reports a failed constructor with its whole traceback."""
    lines = without_colours(text).strip().splitlines() or ["Serve gave no cause."]
    return own_error(text) or f"The cluster did not start: {lines[-1]}"
