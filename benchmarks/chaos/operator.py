"""The child process that owns a Ray cluster of two nodes on loopback.

It reads its settings and then one order a line, as JSON, and answers each on the descriptor in its argument.
"""

import json
import os
import sys
import time
from contextlib import suppress

import psutil
import ray
from ray import serve
from ray.cluster_utils import Cluster
from ray.serve._private.common import DeploymentID
from ray.serve.context import _get_global_client

from benchmarks.stand_in_replica import TOKEN_KIB, StandInReplica
from headrace.deploy import draining, replicas
from headrace.deploy.application import build
from headrace.deploy.processes import end_session
from headrace.settings import Settings

_NODE = {"num_cpus": 1, "object_store_memory": 256 << 20}


class Operator:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cluster = Cluster(initialize_head=True, head_node_args=_NODE | {"include_dashboard": False})
        ray.init(self._cluster.address, log_to_driver=False)
        self.add_node()
        serve.start(proxy_location="Disabled")
        self.redeploy()

    def add_node(self) -> None:
        self._node = self._cluster.add_node(**_NODE)

    def kill_node(self) -> None:
        raylet = psutil.Process(self._node.all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._cluster.worker_nodes.remove(self._node)

    def drain_node(self) -> None:
        """As a pod's preStop hook does, before the pod is killed."""
        node = self._node
        draining.drain_node(self._cluster.address, node.node_id, node.raylet_socket_name, limit_s=45)
        with suppress(psutil.NoSuchProcess):
            self.kill_node()

    def head(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def await_running(self) -> None:
        """Until every actor is up, the standby router too."""
        while serve.status().applications["chaos"].status != "RUNNING" or any(
            set(each.replica_states) != {"RUNNING"}
            for each in serve.status().applications["chaos"].deployments.values()
        ):
            time.sleep(0.2)

    def redeploy(self) -> None:
        """Replaces every actor."""
        application = build(self._settings, listen=True)
        try:
            serve.run(application, name="chaos", route_prefix=None, external_scaler_enabled=True)
        except RuntimeError as error:  # it may only name the deployment
            raise RuntimeError(serve.status()) from error

    def scale(self, count: int) -> None:
        """As Serve's scaling route does, which would need the dashboard."""
        controller = _get_global_client()._controller
        ray.get(controller.update_deployment_replicas.remote(DeploymentID("replica", "chaos"), count))


def main() -> None:
    with open(int(sys.argv[1]), "w", buffering=1) as answers:
        os.set_inheritable(answers.fileno(), False)
        try:
            settings = json.loads(sys.stdin.readline())
            if token_kib := settings.pop("stand_in", None):
                os.environ[TOKEN_KIB], replicas.ReplicaActor = str(token_kib), StandInReplica
            operator = Operator(Settings(**settings))
            print("null", file=answers)
            for name, *arguments in map(json.loads, sys.stdin):
                print(json.dumps(getattr(operator, name)(*arguments)), file=answers)
        except Exception:
            sys.excepthook(*sys.exc_info())
        finally:
            end_session(os.getpid())
            os._exit(0)


if __name__ == "__main__":
    main()
