"""A folder that has a model's files with other weights, by links. Needs no torch."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from headrace.models.files import WEIGHT_INDEX, read_json
from headrace.models.overrides import Json, config_with_overrides
from headrace.protocol.errors import StartupError


def link_weights(view: Path, model: Path, files: list[Path], overrides: Json) -> None:
    """Fills the empty folder `view`. `files` are safetensors, and may have a config.json among them."""
    configs = [file for file in files if file.name == "config.json"]
    config = config_with_overrides(read_json(configs[0] if configs else model / "config.json"), overrides)
    config.pop("transformers_weights", None)
    (view / "config.json").write_text(json.dumps(config))

    weight_map: dict[str, str] = {}
    for number, file in enumerate(each for each in files if each not in configs):
        link = view / f"{number:05}-{file.name}"
        link.symlink_to(file.absolute())
        weight_map |= dict.fromkeys(_tensor_names(file), link.name)
    if not weight_map:
        raise StartupError("The weights have no tensors.")
    (view / WEIGHT_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))

    for file in model.iterdir():
        if ".safetensors" not in file.name and file.name != "config.json":
            (view / file.name).symlink_to(file.absolute())


def _tensor_names(file: Path) -> list[str]:
    try:
        with safe_open(file, "numpy") as tensors:
            return list(tensors.keys())
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{file.name} is damaged, or is no safetensors file: {error}") from None
