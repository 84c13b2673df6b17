"""From what a caller names, a folder or a Hub id, to the files that replicas are to read."""

import os
import secrets
from pathlib import Path

from headrace.models.files import fetch_model, is_inside, weight_files
from headrace.models.hub import check_may_be_id
from headrace.models.lora.files import CONFIG, WEIGHTS, adapter_digest, fetch_adapter
from headrace.protocol.errors import StartupError
from headrace.protocol.registry import Files


def resolved(source: str, directory: Path) -> str:
    """A relative path is from `directory`, where the server was started."""
    path = directory / source
    try:
        return str(path) if path.exists() else source
    except OSError as error:
        raise StartupError(f"{source:.200} cannot be read: {error.strerror}.") from None


def adapter_files(source: str) -> Files:
    folder = fetch_adapter(source)
    try:
        stamps = Files.in_folder("", folder, [CONFIG, WEIGHTS]).stamps  # first, so that a later change shows
        return Files(adapter_digest(folder), stamps, str(folder))
    except OSError as error:
        raise StartupError(f"{error.filename} cannot be read: {error.strerror}.") from None


def weights_files(source: str) -> Files:
    """Their key is new each time: reading them only to name them would double an update's time."""
    folder = Path(os.path.expanduser(source)).absolute()
    if not folder.is_dir():
        check_may_be_id(source)
        folder = fetch_model(source)
    names = [str(file.relative_to(folder)) for file in weight_files(folder) if file.is_relative_to(folder)]
    if len(names) < len(weight_files(folder)) or not all(map(is_inside, names)):
        raise StartupError(f"The index of the weights in {folder} names a file outside that folder.")
    configs = ["config.json"] if (folder / "config.json").exists() else []
    return Files.in_folder(secrets.token_hex(16), folder, [*names, *configs])
