"""`--hf-overrides`: changes to a model's config.json. Needs no torch.

They are written into a folder that links to the model's other files. So whatever reads the config sees them,
transformers and the fingerprint included, and no reader has to be told.
"""

import hashlib
import json
import math
import tempfile
from pathlib import Path
from typing import Any

from headrace.models.files import model_name, read_json
from headrace.models.formats.scheme import CONFIG_FIELDS
from headrace.protocol.errors import StartupError

Json = dict[str, Any]
ROTARY_FIELDS = ("rope_parameters", "rope_scaling", "rope_theta")
# The rotary parameters that belong to the weights, whatever the scaling.
_UNSCALED_PARAMETERS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_POSITIVE_PARAMETERS = ("rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings")
_OF_THE_FILES = ("auto_map", *CONFIG_FIELDS, "transformers_weights")


def with_overrides(folder: Path, overrides: Json) -> Path:
    """The model's folder as it would be with them, and with the files that it has now."""
    stated = read_json(folder / "config.json")
    if not (overrides or _added_scaling(stated)):
        return folder
    from huggingface_hub.constants import HF_ASSETS_CACHE

    config = json.dumps(config_with_overrides(stated, overrides), sort_keys=True)
    others = sorted(file for file in folder.absolute().iterdir() if file.name != "config.json")
    key = hashlib.sha256(repr((config, others)).encode()).hexdigest()
    view = Path(HF_ASSETS_CACHE, "headrace", "overrides-v1", key, model_name(folder)).absolute()
    try:
        if not view.exists():
            _write_folder(view, config, others)
    except OSError as error:
        if not view.exists():  # or another process wrote it first
            raise _refusal(f"HF_ASSETS_CACHE must be a writable folder: {error}") from None
    return view


def config_with_overrides(config: Json, overrides: Json) -> Json:
    return overridden(config, changes) if (changes := _added_scaling(config) | overrides) else config


def _write_folder(folder: Path, config: str, linked: list[Path]) -> None:
    """It appears whole, since the gateways and replicas of a node start together."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        (draft / "config.json").write_text(config)
        for file in linked:
            (draft / file.name).symlink_to(file)
        draft.rename(folder)


def _added_scaling(config: Json) -> Json:
    """A `rope_scaling` added by hand to a file of transformers 5, which would then lose its theta."""
    text = config.get("text_config") or config
    scaling, parameters = text.get("rope_scaling"), text.get("rope_parameters")
    if not (scaling and isinstance(scaling, dict) and isinstance(parameters, dict)):
        return {}
    return {"rope_scaling": scaling} if "rope_theta" in parameters.keys() - {*scaling, *text} else {}


def overridden(config: Json, overrides: Json) -> Json:
    """Objects are merged. A field that only the text model of a multimodal one has goes to that."""
    if fixed := overrides.keys() & _OF_THE_FILES:
        raise _refusal(f"{min(fixed)} describes the checkpoint's files, and cannot be changed")
    if isinstance(text := config.get("text_config"), dict):
        moved = {
            name: value
            for name, value in overrides.items()
            if name in ROTARY_FIELDS or (name in text and name not in config)
        }
        config = config | {"text_config": overridden(text, moved)}
        overrides = {name: value for name, value in overrides.items() if name not in moved}
    result = _with_rotary(config, overrides) if overrides.keys() & ROTARY_FIELDS else dict(config)
    for name, value in overrides.items():
        if name in ROTARY_FIELDS:
            continue
        if isinstance(config.get(name), dict) and name.endswith("_config") and not isinstance(value, dict):
            raise _refusal(f"{name} must be an object")
        is_nested = isinstance(value, dict) and isinstance(config.get(name), dict)
        result[name] = overridden(config[name], value) if is_nested else value
    return result


def _with_rotary(config: Json, overrides: Json) -> Json:
    """transformers 4 wrote `rope_scaling` beside `rope_theta`, and 5 writes both into `rope_parameters`.

    An override may use either form on either file.
    """
    field = "rope_parameters" if config.get("rope_parameters") else "rope_scaling"
    parameters = config.get(field) or {}
    if field == "rope_parameters" and config.get("rope_scaling"):
        parameters = _merged_rotary(parameters, config["rope_scaling"])
    for name in ("rope_scaling", "rope_parameters"):
        if name in overrides:
            change = {"rope_type": "default"} if overrides[name] is None else overrides[name]
            parameters = _merged_rotary(parameters, change)
    result = {
        name: value for name, value in config.items() if name not in ("rope_scaling", "rope_parameters")
    }
    if "rope_theta" in overrides:
        with_theta = _merged_rotary(parameters, {"rope_theta": overrides["rope_theta"]})
        if field == "rope_parameters" or "rope_theta" in parameters:
            parameters = with_theta
        else:
            result["rope_theta"] = overrides["rope_theta"]
    return result | {field: parameters or None}


def _merged_rotary(stated: Json, change: Any) -> Json:
    if not isinstance(change, dict):
        raise _refusal("rope_scaling and rope_parameters must be objects")
    if "full_attention" in stated:  # each kind of layer has its own, and only these see a long context
        changes = change if change.keys() <= stated.keys() else {"full_attention": change}
        return stated | {kind: _merged_rotary(stated[kind] or {}, each) for kind, each in changes.items()}
    for name, value in change.items():
        if not _fits(name, value):
            raise _refusal(f"the rotary parameter {name} cannot be {json.dumps(value)[:100]}")
    kind = _rotary_type(change) or _rotary_type(stated) or "default"
    if kind != (_rotary_type(stated) or "default"):
        stated = {name: value for name, value in stated.items() if name in _UNSCALED_PARAMETERS}
    if kind == "default" and "factor" in change:
        raise _refusal('a rotary factor needs a rope_type, such as "yarn"')
    return {name: value for name, value in (stated | change).items() if name != "type"} | {"rope_type": kind}


def _fits(name: str, value: Any) -> bool:
    """transformers only warns of most bad rotary parameters."""
    if name in ("type", "rope_type"):
        return isinstance(value, str)
    if name in _POSITIVE_PARAMETERS:
        return type(value) in (int, float) and 0 < value < math.inf
    numbers = value if isinstance(value, list) else [value]
    return value is None or all(isinstance(each, int | float) for each in numbers)


def _rotary_type(parameters: Json) -> Any:
    return parameters.get("rope_type") or parameters.get("type")


def _refusal(cause: str) -> StartupError:
    return StartupError(f"--hf-overrides: {cause}.")
