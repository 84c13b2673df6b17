"""A pod's preStop hook, `python -m headrace.deploy.draining SECONDS`: drains its Ray node.

Serve starts other actors in place of this node's, and stops these gracefully, in time for the deadline.
"""

import subprocess
import sys
import time
from contextlib import suppress

import psutil
import ray

from headrace.deploy.liveness import vital_processes


def drain_node(gcs_address: str, node_id: str, raylet_socket: str, limit_s: int) -> None:
    """Returns once the node, which is on this machine, has none of Serve's replicas, or at the limit."""
    raylet, deadline = vital_processes(raylet_socket)["raylet"], time.monotonic() + limit_s
    command = [sys.executable, "-m", "ray.scripts.scripts", "drain-node", f"--address={gcs_address}"]
    command += [f"--node-id={node_id}", f"--deadline-remaining-seconds={limit_s}"]
    command += ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=Its pod is being deleted."]
    subprocess.run(command, check=True)
    with suppress(psutil.NoSuchProcess):  # a raylet that drains exits once it is idle
        while time.monotonic() < deadline and any(map(_is_serve_replica, raylet.children())):
            time.sleep(0.5)


def _is_serve_replica(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return "".join(process.cmdline()).startswith("ray::ServeReplica")
    return False


def main() -> None:
    ray.init("auto", log_to_driver=False)
    context = ray.get_runtime_context()
    gcs_address, node_id = context.gcs_address, context.get_node_id()
    (node,) = (each for each in ray.nodes() if each["NodeID"] == node_id)
    ray.shutdown()  # or this process would end with the raylet
    drain_node(gcs_address, node_id, node["RayletSocketName"], int(sys.argv[1]))


if __name__ == "__main__":
    main()
