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
    if not ray.get(ray.remote(num_cpus=0)(delete_application).remote(application_name(namespace))):
        raise NotFoundError(f"This Ray cluster runs no Headrace in the namespace {namespace!r}.")


def added_applications(main: str) -> list[str]:
    """Those of its added models."""
    from ray import serve

    return [name for name in serve.status().applications if name.startswith(f"{main}+")]


def delete_application(name: str) -> bool:
    """Inside the cluster, so that it works over Ray Client too."""
    from ray import serve

    if found := name in serve.status().applications:
        serve.delete(name)
    for added in added_applications(name):  # which its manager removes, unless that was down
        serve.delete(added)
    return found
