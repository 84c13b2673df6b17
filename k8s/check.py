"""Renders every kustomization, and has a real API server on loopback dry-run it. No pod runs.

It needs etcd, kube-apiserver, kubectl and openssl on PATH, and KubeRay's schemas in the folder KUBERAY_CRDS.
"""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

ROOT = Path(__file__).parent
# The Prometheus Operator's schema is not at hand, so only a PodMonitor's outline is checked.
_ANY = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
POD_MONITOR = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "podmonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "PodMonitor", "plural": "podmonitors"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": _ANY}],
    },
}


@contextmanager
def api_server(folder: Path) -> Iterator[list[str]]:
    """The kubectl command that reaches it."""
    with ExitStack() as probes:
        sockets = [probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        port, *etcd_ports = (each.getsockname()[1] for each in sockets)
    (clients, peers), token = (f"http://127.0.0.1:{each}" for each in etcd_ports), secrets.token_hex(16)
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    etcd = ["etcd", f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
    etcd += [f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"]
    server = ["kube-apiserver", f"--etcd-servers={clients}", f"--secure-port={port}", "--cert-dir=."]
    server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    server += ["--service-account-key-file=key", "--service-account-signing-key-file=key"]
    server += ["--service-account-issuer=check", "--token-auth-file=tokens"]
    kubectl = ["kubectl", f"--kubeconfig={os.devnull}", f"--cache-dir={folder}", f"--token={token}"]
    kubectl += [f"--server=https://127.0.0.1:{port}", f"--certificate-authority={folder}/apiserver.crt"]

    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for command in ([*etcd, f"--initial-cluster=default={peers}"], server):
            stack.callback(
                stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)).kill
            )
        deadline = time.monotonic() + 120
        while subprocess.run([*kubectl, "get", "namespace", "default"], capture_output=True).returncode:
            if time.monotonic() > deadline:
                sys.exit(f"The API server did not start:\n{(folder / 'log').read_text()[-2000:]}")
            time.sleep(0.3)
        yield kubectl


def main() -> None:
    schemas = Path(os.environ.get("KUBERAY_CRDS", ""), "ray.io_rayservices.yaml")
    if not schemas.exists():
        sys.exit("Set KUBERAY_CRDS to the folder of KubeRay's schemas, such as ray.io_rayservices.yaml.")
    if missing := [
        each for each in ("etcd", "kube-apiserver", "kubectl", "openssl") if not shutil.which(each)
    ]:
        sys.exit(f"Not on PATH: {', '.join(missing)}.")

    with tempfile.TemporaryDirectory() as folder, api_server(Path(folder)) as kubectl:

        def run(*arguments: str | Path, input: str = "", succeeds: bool = True) -> str:
            done = subprocess.run([*kubectl, *arguments], input=input, capture_output=True, text=True)
            if (done.returncode == 0) != succeeds:
                sys.exit(done.stderr or "The API server accepted a misspelt field.")
            return done.stdout

        run("apply", "--server-side", "-f", schemas.parent, "-f", "-", input=json.dumps(POD_MONITOR))
        # Waiting for a condition fails on a schema that has none yet, so its name comes first.
        run("wait", "--for=jsonpath={.status.acceptedNames.kind}", "--all", "crd")
        run("wait", "--for=condition=Established", "--all", "crd")
        dry_run = ("apply", "--dry-run=server", "--validate=strict", "-f", "-")
        for path in (*sorted(ROOT.glob("overlays/*")), ROOT / "job"):
            manifests = run("kustomize", path)
            print(f"{path.relative_to(ROOT)}:\n{run(*dry_run, input=manifests)}")
            run(*dry_run, input=manifests.replace("rayVersion", "rayVersoin"), succeeds=False)


if __name__ == "__main__":
    main()
