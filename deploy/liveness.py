"""Notices, in the driver, the death of a part of Ray that nothing would start again."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
import ray

# Ray lets a GCS with fault tolerance be away for this long, and then ends the driver without a word of ours.
_GCS_PATIENCE_S = 0.9 * float(os.environ.get("RAY_gcs_rpc_server_reconnect_timeout_s", 60))  # noqa: SIM112


class RayWatch:
    """Calls `report` once, from a thread of its own, with the cause."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._node_id = ray.get_runtime_context().get_node_id()
        self._processes = vital_processes(self._own_node()["RayletSocketName"])
        self._asked_at, self._is_node_alive = math.inf, True
        threading.Thread(target=self._ask_gcs, daemon=True).start()
        threading.Thread(target=self._watch, args=(report,), daemon=True).start()

    def cause(self) -> str | None:
        for name, process in self._processes.items():
            if not _is_alive(process):
                return f"Ray's {name} (pid {process.pid}) has died."
        if not self._is_node_alive:
            return "Ray has declared this node dead, since its raylet did not answer."
        if time.monotonic() - self._asked_at > _GCS_PATIENCE_S:
            return f"Ray's GCS has not answered for {_GCS_PATIENCE_S:.0f} s."
        return None

    def _watch(self, report: Callable[[str], None]) -> None:
        while not (cause := self.cause()):
            time.sleep(0.2)
        report(cause)

    def _ask_gcs(self) -> None:
        """A call blocks for as long as the GCS is away."""
        while True:
            self._asked_at = min(self._asked_at, time.monotonic())
            with suppress(Exception):  # Ray raises many kinds
                self._is_node_alive, self._asked_at = self._own_node()["Alive"], math.inf
            time.sleep(3)

    def _own_node(self) -> Any:
        return next(node for node in ray.nodes() if node["NodeID"] == self._node_id)


def vital_processes(raylet_socket: str) -> dict[str, psutil.Process]:
    """This node's raylet, and the GCS if the driver started it."""
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name() == "raylet" and f"--raylet_socket_name={raylet_socket}" in process.cmdline():
                found["raylet"] = process
            elif process.name() == "gcs_server" and process.ppid() == os.getpid():
                found["GCS"] = process
    return found


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
