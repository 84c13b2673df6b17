"""A model's files, from a folder or the Hugging Face Hub. Needs neither torch nor transformers."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from headrace.protocol.errors import StartupError

_TEXT_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]
_SUBFOLDERS = ["[!0-9]*/*"]  # but not the numbered modules of an embedding model
_WEIGHT_FILES = ["model*.safetensors"]


def fetch_model(model: str, weights: bool = True, code: bool = False) -> Path:
    """The model's folder. A model that cannot run is refused before its weights are downloaded."""
    is_local = Path(model).expanduser().is_dir()
    folder = Path(model).expanduser().resolve() if is_local else _download(model, _TEXT_FILES)
    _check_supported(model, folder)
    if weights:
        if not is_local:
            folder = _download(model, _TEXT_FILES + _WEIGHT_FILES + ["*.py"] * code, show_progress=True)
        weight_files(folder)
    return folder


def fetch_tokenizer(source: str) -> Path:
    """A tokenizer.json, or the folder of a tokenizer."""
    path = Path(source).expanduser()
    return path.absolute() if path.exists() else _download(source, _TEXT_FILES)


def _download(model: str, patterns: list[str], show_progress: bool = False) -> Path:
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """Shown only on a terminal, and only for a download that takes a while."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs |= {"disable": None if show_progress else True, "leave": False, "delay": 1}
            super().__init__(*args, **kwargs)

    try:
        return Path(
            snapshot_download(model, allow_patterns=patterns, ignore_patterns=_SUBFOLDERS, tqdm_class=Bar)
        )
    except GatedRepoError:
        raise StartupError(
            f"Model {model!r} is gated: accept its terms on the Hub and set HF_TOKEN."
        ) from None
    except Exception as error:  # the Hub's client raises OS, HTTP and validation errors alike
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StartupError(
            f"Model {model!r} is not a folder, and {constants.ENDPOINT} did not provide it: {cause}"
        ) from None


def _check_supported(model: str, folder: Path) -> None:
    config = read_json(folder / "config.json")
    if not config and (folder / "adapter_config.json").exists():
        raise StartupError(f"Model {model!r} is a LoRA adapter; merge it into its base model first.")
    if not config:
        raise StartupError(f"Model {model!r} has no config.json.")
    if config.get("is_encoder_decoder"):
        raise StartupError(
            f"Model {model!r} is an encoder-decoder ({config.get('model_type')}); Headrace runs decoders."
        )
    if quantization := (config.get("text_config") or config).get("quantization_config") or config.get(
        "quantization_config"
    ):
        method = quantization.get("quant_method", "an unknown method")
        raise StartupError(f"Model {model!r} is quantized with {method}; Headrace needs unquantized weights.")


def read_json(path: Path) -> dict[str, Any]:
    """Empty where the file does not exist."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    shards = read_json(index).get("weight_map", {})
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise StartupError(f"The weight_map in {index} must map tensors to file names.")
    files = [folder / name for name in sorted(set(shards.values())) or ["model.safetensors"]]
    for file in files:
        if not file.exists():
            raise StartupError(f"{folder} has no {file.name}; Headrace reads safetensors weights only.")
    return files


def fingerprint(folder: Path, quantize: str | None = None, tokenizer: Path | None = None) -> str:
    """Covers the weights, their quantization, the config and the tokenizer."""
    source = tokenizer or folder
    vocabulary = [source if source.is_file() else source / "tokenizer.json"]
    if not vocabulary[0].exists():
        vocabulary = [*sorted(source.glob("*.model")), source / "vocab.json", source / "merges.txt"]
    files = [*weight_files(folder), folder / "config.json", *vocabulary]
    digests = [_sha256(file) for file in files if file.exists()] + ([quantize] if quantize else [])
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:32]


def _sha256(file: Path) -> str:
    if re.fullmatch("[0-9a-f]{64}", file.resolve().name):  # the Hub's cache names large files by this hash
        return file.resolve().name
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
