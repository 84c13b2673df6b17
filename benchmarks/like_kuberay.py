"""The manifest's Serve config on a Ray head and one worker on loopback, set up as KubeRay would."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from benchmarks.ray_head import free_ports, ray_head, ray_worker
from benchmarks.timing import BenchmarkError
from headrace import Client, HeadraceError
from headrace.deploy.redis_server import redis_socket, start_redis

MANIFEST = Path(__file__).parents[1] / "k8s/base/rayservice.yaml"
_PATIENCE_S = 120


def _proxy_variables(folder: Path) -> dict[str, str]:
    """Pods have their ports and files to themselves; these nodes share a machine."""
    folder.mkdir()
    ports = zip(("STATS_PORT", "METRICS_PORT"), free_ports(2), strict=True)
    files = (
        "CONFIG_FILE_LOC",
        "SOCKET_PATH",
        "SERVER_STATE_FILE",
        "EXPORTER_SOCKET_PATH",
        "METRICS_SOCKET_PATH",
    )
    values = {"LOG_TARGET": "stderr", "SERVER_STATE_BASE": folder, **dict(ports)}
    values |= {name: folder / str(index) for index, name in enumerate(files)}
    return {f"RAY_SERVE_HAPROXY_{name}": str(value) for name, value in values.items()}


@contextmanager
def like_kuberay(settings: dict[str, Any], **variables: str) -> Iterator[Client]:
    """A client of the worker's proxy. `settings` and `variables` go over the manifest's."""
    spec = yaml.safe_load(MANIFEST.read_bytes())["spec"]
    head, (worker,) = (spec["rayClusterConfig"][name] for name in ("headGroupSpec", "workerGroupSpecs"))
    config, (port, worker_port) = yaml.safe_load(spec["serveConfigV2"]), free_ports(2)
    config["applications"][0]["args"] |= settings | {"gateways": 1}
    config["http_options"] = {"host": "127.0.0.1", "port": port}
    stated = head["template"]["spec"]["containers"][0]["env"]
    variables = {"HEADRACE_REQUEST_LOG": os.devnull} | variables  # here, /proc/1 is not a pod's own
    variables = {each["name"]: each["value"] for each in stated if "value" in each} | variables
    flags = [f"--labels={name}={value}" for name, value in head["labels"].items()]
    flags += [f"--{name}={value}" for name, value in head["rayStartParams"].items()]

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        stack.callback(stack.enter_context(start_redis(folder)).kill)
        key = settings.get("api_key") or secrets.token_hex(8)
        variables |= {"HEADRACE_REDIS_URL": f"unix://{redis_socket(folder)}", "HEADRACE_API_KEY": key}
        variables["RAY_SERVE_WORKER_PROXY_HTTP_PORT"] = str(worker_port)
        ray = stack.enter_context(ray_head(*flags, **variables, **_proxy_variables(folder / "h")))
        num_cpus = int(worker["rayStartParams"]["num-cpus"])
        stack.enter_context(ray_worker(ray, num_cpus, **_proxy_variables(folder / "w")))

        (folder / "serve.yaml").write_text(yaml.safe_dump(config))
        serve, address = Path(sys.executable).with_name("serve"), f"--address={ray.dashboard}"
        deploy = [serve, "deploy", address, "serve.yaml"]
        subprocess.run(deploy, cwd=folder, env=ray.environment, stdout=sys.stderr, check=True)
        client = stack.enter_context(Client(f"http://127.0.0.1:{worker_port}", api_key=key))
        if not _becomes_ready(client):
            status = subprocess.run([serve, "status", address], env=ray.environment, capture_output=True)
            raise BenchmarkError(f"the deployment did not come up:\n{status.stdout.decode()}")
        yield client


def _becomes_ready(client: Client) -> bool:
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        with suppress(HeadraceError):
            if client.cluster()["replicas"]:
                return True
        time.sleep(0.5)
    return False
