"""A Ray cluster on loopback, started as an operator would start one."""

import random
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from headrace.deploy.environment import QUIET_RAY, private_ray_environment
from headrace.deploy.processes import end_session

RAY = [sys.executable, "-m", "ray.scripts.scripts"]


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
def ray_node(environment: dict[str, str], *options: str) -> Iterator[None]:
    command = [*RAY, "start", "--object-store-memory=100000000", *options]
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
        with ray_node(environment, "--head", *options):
            gcs, client, dashboard, _ = (f"127.0.0.1:{port}" for port in ports)
            yield Head(gcs, f"ray://{client}", f"http://{dashboard}", environment)
