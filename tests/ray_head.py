import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from headrace.deploy.environment import QUIET_RAY, private_ray_environment
from headrace.deploy.processes import end_session
from tests.cli.running import free_ports

RAY = [sys.executable, "-m", "ray.scripts.scripts"]


class Head(NamedTuple):
    address: str
    client_address: str
    dashboard: str
    environment: dict[str, str]  # in which it can be reached


@contextmanager
def ray_head(*options):
    """`ray start --head` on loopback, with a token."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        environment = QUIET_RAY | private_ray_environment(Path(folder))
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        subprocess.run(
            [*RAY, "get-auth-token", "--generate"], env=environment, check=True, capture_output=True
        )
        names = ("port", "ray-client-server-port", "dashboard-port", "dashboard-agent-listen-port")
        ports = free_ports(len(names))
        options += (*(f"--{name}={port}" for name, port in zip(names, ports, strict=True)),)
        command = [*RAY, "start", "--head", "--object-store-memory=100000000", *options]
        head = subprocess.Popen(command, env=environment, start_new_session=True)
        try:
            assert head.wait(180) == 0
            gcs, client, dashboard, _ = (f"127.0.0.1:{port}" for port in ports)
            yield Head(gcs, f"ray://{client}", f"http://{dashboard}", environment)
        finally:
            end_session(head.pid)
