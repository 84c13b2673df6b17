"""A Ray cluster on loopback, started as an operator would start one."""

import json
import random
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from headrace.deploy.environment import QUIET_RAY, private_ray_environment
from headrace.deploy.processes import end_session

RAY = [sys.executable, "-m", "ray.scripts.scripts"]
_OBJECT_STORE = 100 << 20
# `ray start --address` refuses a cluster confined to loopback, so this joins as ray.cluster_utils does.
_JOIN = """
import json, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
Node(RayParams(**json.loads(sys.argv[1])), head=False, shutdown_at_exit=False, spawn_reaper=False)
"""


class Head(NamedTuple):
    address: str
    client_address: str
    dashboard: str
    environment: dict[str, str]  # in which it can be reached


def free_ports(count: int) -> list[int]:
    """Between the ranges from which Ray's workers and the kernel choose, so nothing takes them meanwhile."""
    ports: list[int] = []
    while len(ports) < count:
        with suppress(OSError), socket.create_server(("127.0.0.1", random.randrange(24000, 32000))) as probe:
            ports = list({*ports, probe.getsockname()[1]})
    return ports


@contextmanager
def _started(command: list[str], environment: dict[str, str]) -> Iterator[None]:
    start = subprocess.Popen(command, env=environment, stdout=sys.stderr, start_new_session=True)
    try:
        if start.wait(180):
            raise subprocess.CalledProcessError(start.returncode, command)
        yield
    finally:
        end_session(start.pid)


@contextmanager
def ray_head(*options: str, **variables: str) -> Iterator[Head]:
    """`ray start --head` on loopback, with a token."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        environment = QUIET_RAY | private_ray_environment(Path(folder)) | variables
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        subprocess.run(
            [*RAY, "get-auth-token", "--generate"], env=environment, check=True, capture_output=True
        )
        names = ("port", "ray-client-server-port", "dashboard-port", "dashboard-agent-listen-port")
        ports = free_ports(len(names))
        options += (*(f"--{name}={port}" for name, port in zip(names, ports, strict=True)),)
        start = [*RAY, "start", "--head", f"--object-store-memory={_OBJECT_STORE}", *options]
        with _started(start, environment):
            gcs, client, dashboard, _ = (f"127.0.0.1:{port}" for port in ports)
            yield Head(gcs, f"ray://{client}", f"http://{dashboard}", environment)


def ray_worker(head: Head, num_cpus: int, **variables: str) -> AbstractContextManager[None]:
    node = {"gcs_address": head.address, "num_cpus": num_cpus, "object_store_memory": _OBJECT_STORE}
    node |= {"node_manager_port": 0, "dashboard_agent_listen_port": free_ports(1)[0]}
    node |= {"min_worker_port": 20000, "max_worker_port": 23999, "include_log_monitor": False}
    return _started([sys.executable, "-c", _JOIN, json.dumps(node)], head.environment | variables)
