"""An adapter's files, as PEFT saves them. Needs no torch."""

import hashlib
import os
from pathlib import Path
from typing import Any

from headrace.models.digests import content_digest
from headrace.models.files import read_json
from headrace.protocol.errors import StartupError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_VARIANTS = (  # fields that make it more than a sum of two products
    "use_dora",
    "lora_bias",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "trainable_token_indices",
)
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")  # values of init_lora_weights


def fetch_adapter(source: str) -> Path:
    """The folder of a path or a Hub id. An adapter that cannot run is refused by its config."""
    folder = Path(os.path.expanduser(source))
    if not folder.is_dir():
        from headrace.models.hub import Snapshot, check_may_be_id

        check_may_be_id(source)
        snapshot = Snapshot(source, None, first=[CONFIG], last=[WEIGHTS])
        read_adapter_config(snapshot.folder)
        snapshot.fetch_required([WEIGHTS])
        folder = snapshot.folder
    read_adapter_config(folder)
    if not (folder / WEIGHTS).is_file():
        raise StartupError(f"{source} has no {WEIGHTS}; Headrace reads safetensors weights only.")
    return folder.absolute()


def read_adapter_config(folder: Path) -> dict[str, Any]:
    if not (config := read_json(folder / CONFIG)):
        raise StartupError(f"{folder} has no {CONFIG}, so it is no adapter of PEFT's.")
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise StartupError(f"The adapter's peft_type is {kind!r:.100}; Headrace runs LORA.")
    if variant := next(filter(config.get, _VARIANTS), None):
        raise StartupError(f"The adapter uses {variant}, which is not supported. Merge it into its model.")
    if (start := str(config.get("init_lora_weights")).lower()).startswith(_CHANGING_THE_BASE):
        raise StartupError(
            f"The adapter began with {start:.40}, which changes the model's own weights. "
            "Save it with PEFT's `path_initial_model_for_weight_conversion`."
        )
    return config


def adapter_digest(folder: Path) -> str:
    """Names it by its content."""
    parts = [content_digest(folder / name) for name in (CONFIG, WEIGHTS)]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]
