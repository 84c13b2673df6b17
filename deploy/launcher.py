"""Deploys each added model's replicas as a Serve application of its own, so that no other has to restart."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.serve import Application

from headrace.deploy.models import locate_entry
from headrace.deploy.preflight import check_ranks
from headrace.deploy.removal import added_applications
from headrace.deploy.replicas import LIGHT, bind_replicas
from headrace.deploy.resources import Share, check_room, live_nodes, share_of
from headrace.deploy.rollout import roll_out
from headrace.manager.sources import resolved
from headrace.model_entries import own_settings
from headrace.protocol.errors import StartupError
from headrace.settings import Settings

_PATHS = ("model", "tokenizer", "draft_model")


@dataclass(frozen=True, slots=True)
class Launcher:
    """The manager runs it. With `may_grow`, nodes are added for replicas that find none."""

    settings: Settings
    cluster_id: str
    may_grow: bool
    directory: Path  # where relative paths start

    def locate(self, entry: dict[str, Any]) -> dict[str, Any]:
        own = self.settings.of_entry(entry)
        check_ranks(own)
        if own.trust_remote_code and not self.settings.trust_remote_code:
            raise StartupError("`trust_remote_code` needs a cluster that was started with it.")
        paths = {name: resolved(getattr(own, name), self.directory) for name in _PATHS if getattr(own, name)}
        named = own_settings(entry) | paths | {"served_model_name": own.model_name}
        if own.kv_offloading_dir:
            named["kv_offloading_dir"] = str(self.directory / Path(own.kv_offloading_dir).expanduser())
        named["lora_modules"] = {
            name: resolved(path, self.directory) for name, path in own.lora_modules.items()
        }
        return locate_entry(self.settings, named, lambda step: None, nodes_fetch=True)

    def start(self, application: str, model: str, settings: Settings, is_configured: bool) -> None:
        try:
            share = self._share(settings, is_configured)
            roll_out(_with_ingress(bind_replicas(settings, share, self.cluster_id, model)), application)
        except StartupError as error:
            raise StartupError(f"Model {model!r}: {error.message}") from None

    def stop(self, application: str) -> None:
        serve.delete(application)

    def stop_all_but(self, main: str, applications: Collection[str]) -> None:
        for name in added_applications(main):
            if name not in applications:
                serve.delete(name)

    def is_being_deleted(self, application: str) -> bool:
        status = serve.status().applications.get(application)
        return status is None or status.status == "DELETING"

    def _share(self, settings: Settings, is_configured: bool) -> Share:
        others = [each for each in self.settings.all_models() if each.model_name != settings.model_name]
        share = share_of(settings, others, live_nodes(), self.may_grow)
        if is_configured or (self.may_grow and settings.threads):
            return share
        if not share.num_gpus and settings.tensor_parallel == 1:
            return share._replace(num_cpus=0)  # the configured models have reserved the cores
        if not self.may_grow:
            check_room([(settings, share)], ray.available_resources())
        return share


class _Ingress:
    def __init__(self, replicas: object) -> None:
        """Nothing calls it, so it never starts."""


def _with_ingress(replicas: Application) -> Application:
    """Under HAProxy, Serve refuses an ingress with a request router of its own, which the replicas have."""
    idle = {"min_replicas": 0, "max_replicas": 1}
    return serve.deployment(_Ingress, name="ingress", autoscaling_config=idle, ray_actor_options=LIGHT).bind(
        replicas
    )
