"""The driver as its parent sees it: a process that takes orders, tells how it fares, and may die."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path

from pydantic import SecretStr

from headrace.deploy.environment import private_ray_environment
from headrace.deploy.processes import end_session
from headrace.protocol.errors import StartupError
from headrace.settings import Settings

_STOP_S = 60
_STOP_AFTER_A_FAULT_S = 15  # Ray may well not answer
_REMOVAL_S = 30


class DriverProcess:
    """Once it has deployed, `ended` gets None for an orderly end, or else the cause."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self._settings, self._log = settings, folder / "driver.log"
        self.ended: Future[str | None] = Future()
        self._stopping, self._is_stopped, self._has_application = threading.Lock(), False, False
        self._environment = _environment(settings, folder)
        reading, writing = os.pipe()
        self._status = open(reading)  # noqa: SIM115
        with open(writing, "w"), self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "headrace.deploy.driver", str(writing), os.getcwd()],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                cwd=folder,
                env=self._environment,
                pass_fds=[writing],
                start_new_session=True,  # Ctrl-C reaches only us, and the session marks what to end
            )
        self.order(json.dumps(settings.model_dump(), default=SecretStr.get_secret_value))

    def order(self, line: str) -> None:
        assert self.process.stdin is not None
        with suppress(OSError, ValueError):  # its death is told in another way
            self.process.stdin.write(line.encode() + b"\n")

    def await_deployment(self, progress: Callable[[str], None]) -> int:
        """Returns the number of replicas. From then on, a fault stops the rest of the cluster at once."""
        with ExitStack() as stack:
            stack.callback(self._status.close)
            num_replicas = self._follow_start(progress)
            stack.pop_all()
        threading.Thread(target=self._watch, name="headrace-driver", daemon=True).start()
        return num_replicas

    def stop(self, order: str = "stop", patience_s: float = _STOP_S) -> bool:
        """Leaves no process of its own. False if the application may still be on an existing Ray cluster."""
        with self._stopping:
            if self._is_stopped:
                return True
            self._is_stopped = True
            try:
                self.order(order)
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(patience_s)
            finally:
                end_session(self.process.pid)
                with self.process:  # closes its pipe, and waits
                    pass
            is_left = self._has_application and self.process.returncode != 0 and order == "stop"
            return not (self._settings.address and is_left) or self._remove_application()

    def _follow_start(self, progress: Callable[[str], None]) -> int:
        for message in map(json.loads, self._status):
            if "error" in message:
                raise StartupError(message["error"])
            if "deployed" in message:
                return int(message["deployed"])
            self._has_application |= "deploying" in message
            progress(message.get("progress") or message["deploying"])
        raise StartupError(f"The cluster did not start. {self._cause_of_death()}")

    def _watch(self) -> None:
        with self._status:
            message = json.loads(self._status.readline() or "{}")
        if "ended" in message or self._is_stopped:
            return self.ended.set_result(None)
        cause = message.get("error") or self._cause_of_death()
        if not self.stop(patience_s=_STOP_AFTER_A_FAULT_S):
            cause += " If Ray comes back with the application, remove that with `headrace stop`."
        self.ended.set_result(cause)

    def _cause_of_death(self) -> str:
        driver, status = f"Its driver (pid {self.process.pid})", self.process.wait()
        if status < 0 and status != -signal.SIGABRT:
            return f"{driver} was killed by signal {-status} ({signal.strsignal(-status)})."
        lines = self._log.read_text(errors="replace").strip().splitlines() if self._log.exists() else []
        return f"{driver} exited with status {status}" + (f": {lines[-1]}" if lines else ".")

    def _remove_application(self) -> bool:
        """In a process of its own, since a call to a broken Ray can hang, or end its caller."""
        command = [sys.executable, "-P", "-m", "headrace", "stop", f"--address={self._settings.address}"]
        command.append(f"--namespace={self._settings.namespace}")
        with suppress(subprocess.TimeoutExpired):
            done = subprocess.run(command, env=self._environment, capture_output=True, timeout=_REMOVAL_S)
            return done.returncode == 0
        return False


def _environment(settings: Settings, folder: Path) -> dict[str, str]:
    inherited = dict(os.environ) if settings.address else private_ray_environment(folder)
    environment = {
        name: value for name, value in inherited.items() if not name.upper().startswith("HEADRACE_")
    }
    if paths := environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return environment
