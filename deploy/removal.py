"""Removes a deployment from an existing Ray cluster."""

import ray

from headrace.client.over_ray import join_ray
from headrace.deploy import preflight
from headrace.protocol.cluster import application_name
from headrace.protocol.errors import NotFoundError


def remove(address: str, namespace: str) -> None:
    if not address.startswith("ray://"):
        preflight.check_ray(address)
    join_ray(address, log_to_driver=False)
    if not ray.get(ray.remote(num_cpus=0)(_delete).remote(application_name(namespace))):
        raise NotFoundError(f"This Ray cluster runs no Headrace in the namespace {namespace!r}.")


def _delete(name: str) -> bool:
    """Inside the cluster, so that it works over Ray Client too."""
    from ray import serve

    if found := name in serve.status().applications:
        serve.delete(name)
    return found
