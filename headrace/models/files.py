"""A model's files, from a folder or the Hugging Face Hub. Needs neither torch nor transformers."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from headrace.models.digests import content_digest, named_digest
from headrace.models.formats.scheme import SIDE_FILES, Scheme, parse_scheme
from headrace.protocol.errors import StartupError

if TYPE_CHECKING:
    from headrace.models.hub import Snapshot

TEKKEN = "tekken.json"
_CONFIGS = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "added_tokens.json",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_IMAGE_CONFIGS = ("preprocessor_config.json", "processor_config.json")
_EMBEDDING_CONFIGS = ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json")
_OLDER_VOCABULARIES = (  # transformers builds a tokenizer from these
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    TEKKEN,
    "vocab.json",
    "vocab.txt",
)
_VOCABULARIES = ("tokenizer.json", *_OLDER_VOCABULARIES)
_WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
_WEIGHTED_MODULES = ("Dense", "LayerNorm")
_PACKED_TYPES = ("I32", "U32", "I8", "U8", "F8", "F4")
_PARALLEL_READS = 8
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w+)\s+import", re.MULTILINE)


def fetch_model(model: str, weights: bool = True, code: bool = False, revision: str | None = None) -> Path:
    """The model's folder. A model that cannot run is refused before its weights are downloaded."""
    if Path(os.path.expanduser(model)).is_dir():
        folder = Path(os.path.expanduser(model)).resolve()
        _check_supported(model, folder)
    else:
        folder = _download_model(model, revision, weights, code)
    if weights:
        weight_files(folder)
    return folder


def fetch_tokenizer(source: str) -> Path:
    """A tokenizer.json, or the folder of a tokenizer."""
    path = Path(os.path.expanduser(source))
    if path.exists():
        return path.absolute()
    snapshot = _open_snapshot(source)
    snapshot.fetch_optional(_CONFIGS)
    _fetch_vocabulary(snapshot)
    return snapshot.folder


def _open_snapshot(repo: str, revision: str | None = None) -> "Snapshot":
    from headrace.models.hub import Snapshot  # the Hub's client is slow to import, and a folder needs none

    first = ("config.json", "adapter_config.json", "tokenizer_config.json", *_VOCABULARIES)
    snapshot = Snapshot(repo, revision, first, last=(*_VOCABULARIES, _WEIGHTS, WEIGHT_INDEX))
    snapshot.fetch_optional(["config.json"])
    return snapshot


def _download_model(model: str, revision: str | None, weights: bool, code: bool) -> Path:
    snapshot = _open_snapshot(model, revision)
    folder = snapshot.folder
    snapshot.fetch_optional(SIDE_FILES)
    _check_supported(model, folder)
    config = read_json(folder / "config.json")
    image_configs = _IMAGE_CONFIGS if "vision_config" in config else ()
    snapshot.fetch_optional([*_CONFIGS, *_EMBEDDING_CONFIGS, *image_configs])
    _fetch_modules(snapshot)
    _fetch_vocabulary(snapshot)
    if code:
        _fetch_code(snapshot, config.get("auto_map"))
    if weights:
        _fetch_weights(snapshot)
    return folder


def _fetch_weights(snapshot: "Snapshot") -> None:
    if named := _named_weights(snapshot.folder):
        snapshot.fetch_required([named])
    else:
        snapshot.fetch_optional([WEIGHT_INDEX])
        if (snapshot.folder / WEIGHT_INDEX).exists():
            snapshot.fetch_optional([_WEIGHTS])  # beside which the index is a stale one
    heads = [
        f"{path}/{_WEIGHTS}" for path, kind in module_paths(snapshot.folder) if kind in _WEIGHTED_MODULES
    ]
    snapshot.fetch_required([*_weight_names(snapshot.folder), *heads])
    snapshot.fetch_optional(_further_weight_names(snapshot.folder))


def _fetch_vocabulary(snapshot: "Snapshot") -> None:
    snapshot.fetch_optional(["tokenizer.json"])
    if not (snapshot.folder / "tokenizer.json").exists():
        snapshot.fetch_optional(["merges.txt"])
        snapshot.fetch_optional(_OLDER_VOCABULARIES)
    elif _is_mistral_without_template(snapshot.folder):
        snapshot.fetch_optional([TEKKEN])  # for the version of its chat format


def _is_mistral_without_template(folder: Path) -> bool:
    is_mistral = str(read_json(folder / "config.json").get("model_type")).startswith(("mistral", "ministral"))
    stated = read_json(folder / "tokenizer_config.json").get("chat_template")
    return is_mistral and not stated and not any(folder.glob("chat_template.*"))


def module_paths(folder: Path) -> list[tuple[str, str]]:
    """The folder and the class of each module that sentence-transformers runs after the model."""
    file = folder / "modules.json"
    if not file.exists():
        return [(path.name, path.name[2:]) for path in sorted(folder.glob("[0-9]_[A-Z]*")) if path.is_dir()]
    try:
        modules = [(each["path"], each.get("type") or each["path"]) for each in json.loads(file.read_bytes())]
        if not all(is_inside(path) for path, _ in modules):
            raise ValueError("a path leads out of its folder")
        return [(path, re.split("[._]", kind)[-1]) for path, kind in modules if path not in ("", ".")]
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise StartupError(f"{file} is not a valid list of modules: {error}") from None


def _fetch_modules(snapshot: "Snapshot") -> None:
    if (snapshot.folder / "modules.json").exists():
        configs = [
            f"{path}/config.json" for path, kind in module_paths(snapshot.folder) if kind != "Normalize"
        ]
        snapshot.fetch_optional(["config_sentence_transformers.json", *configs])


def _fetch_code(snapshot: "Snapshot", auto_map: Any) -> None:
    """Its classes are `module.Class`. transformers itself fetches those named `repo--module.Class`."""
    pending = set(re.findall(r'"([\w/]+(?:-[\w/]+)*)\.\w+"', json.dumps(auto_map)))
    seen: set[str] = set()
    while pending:
        snapshot.fetch_optional(f"{module}.py" for module in sorted(pending))
        seen |= pending
        pending = {name for module in pending for name in _imports(snapshot.folder, module)} - seen


def _imports(folder: Path, module: str) -> list[str]:
    """The modules beside it that it imports."""
    file = folder / f"{module}.py"
    source = file.read_text(errors="replace") if file.exists() else ""
    return [Path(module).with_name(name).as_posix() for name in _RELATIVE_IMPORT.findall(source)]


def _check_supported(model: str, folder: Path) -> None:
    config = read_json(folder / "config.json")
    if not config and (folder / "adapter_config.json").exists():
        raise StartupError(f"Model {model!r} is a LoRA adapter; give it to --lora-modules, beside its model.")
    if not config and any((folder / name).exists() for name in ("params.json", TEKKEN)):
        raise StartupError(
            f"Model {model!r} is only in Mistral's own layout; Headrace needs transformers' files."
        )
    if not config:
        raise StartupError(f"Model {model!r} has no config.json.")
    if config.get("is_encoder_decoder") and not is_encoder_half(config):
        raise StartupError(
            f"Model {model!r} is an encoder-decoder ({config.get('model_type')}); Headrace runs decoders."
        )
    read_scheme(folder, model)


def read_scheme(folder: Path, model: str | None = None) -> Scheme | None:
    """How its weights are quantized. Refuses a scheme that cannot be read."""
    config = read_json(folder / "config.json")

    def read_side_file(name: str) -> dict[str, Any]:
        """Saving plain weights over a quantized checkpoint leaves its side file behind."""
        fields = read_json(folder / name)
        return {} if fields and has_weights(folder) and all(map(_is_plain, weight_files(folder))) else fields

    return parse_scheme(model or str(folder), config, read_side_file)


def _is_plain(file: Path) -> bool:
    """Whether no matrix, or stack of them, has a type that codes are packed in."""
    try:
        with safe_open(file, "numpy") as tensors:
            return not any(
                each.get_dtype().startswith(_PACKED_TYPES) and len(each.get_shape()) in (2, 3)
                for each in map(tensors.get_slice, tensors.keys())
            )
    except (OSError, SafetensorError):  # loading it names the damage
        return False


def is_encoder_half(config: dict[str, Any]) -> bool:
    """Such as T5's, which sentence-transformers saves without its decoder."""
    return any(str(name).endswith("EncoderModel") for name in config.get("architectures") or ())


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


def _named_weights(folder: Path) -> str | None:
    """A config can name its weights' file or index."""
    name = read_json(folder / "config.json").get("transformers_weights")
    if name is not None and not (isinstance(name, str) and is_inside(name)):
        raise StartupError(
            f"transformers_weights in {folder / 'config.json'} must name a file in that folder."
        )
    return name


def is_in_hub_cache(folder: Path) -> bool:
    return folder.parent.name == "snapshots"


def model_name(folder: Path) -> str:
    """Without its owner."""
    return folder.parents[1].name.rpartition("--")[2] if is_in_hub_cache(folder) else folder.name


def is_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _weight_names(folder: Path) -> list[str]:
    """In transformers' order of preference. Saving a model anew can leave its old index behind."""
    first = _named_weights(folder) or (_WEIGHTS if (folder / _WEIGHTS).exists() else WEIGHT_INDEX)
    if not first.endswith(".json"):
        return [first]
    return _indexed_names(folder / first) or [_WEIGHTS]


def _indexed_names(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map", {})
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise StartupError(f"The weight_map in {index} must map tensors to file names.")
    return sorted(set(shards.values()))


def _further_weight_names(folder: Path) -> list[str]:
    """Beside a whole model in one file, an index can add others, such as a multi-token prediction head's."""
    if _weight_names(folder) != [_WEIGHTS]:
        return []
    try:
        indexed = _indexed_names(folder / WEIGHT_INDEX)
    except StartupError:  # the model does not need its index
        return []
    return [name for name in indexed if name != _WEIGHTS] if _WEIGHTS in indexed else []


def has_weights(folder: Path) -> bool:
    return all((folder / name).exists() for name in _weight_names(folder))


def weight_files(folder: Path) -> list[Path]:
    """Of a tensor that several have, the last one's counts."""
    further = [folder / name for name in _further_weight_names(folder)]
    return [*filter(Path.exists, further), *_own_weight_files(folder)]


def _own_weight_files(folder: Path) -> list[Path]:
    """Those that transformers reads. No other changes an answer."""
    files = [folder / name for name in _weight_names(folder)]
    for file in files:
        if not file.exists():
            raise StartupError(f"{folder} has no {file.name}; Headrace reads safetensors weights only.")
    return files


def fingerprint(folder: Path, quantize: str | None = None, tokenizer: Path | None = None) -> str:
    """Covers the content of the weights, the config and the tokenizer, and the quantization."""
    pieces = sorted(name for name in _OLDER_VOCABULARIES if name.endswith(".model"))
    older = [*pieces, "vocab.json", "merges.txt", "vocab.txt", TEKKEN]
    return _combine(content_digest, _identifying_files(folder, tokenizer, older), quantize)


def fingerprint_aliases(
    folder: Path, quantize: str | None = None, tokenizer: Path | None = None
) -> tuple[str, ...]:
    """What the first release made of these files, if it differs. The streams that it stored carry that."""
    pieces = sorted(file.name for file in (tokenizer or folder).glob("*.model"))
    files = _identifying_files(folder, tokenizer, [*pieces, "vocab.json", "merges.txt"])
    return tuple({_combine(named_digest, files, quantize)} - {fingerprint(folder, quantize, tokenizer)})


def _identifying_files(folder: Path, tokenizer: Path | None, older_vocabulary: list[str]) -> list[Path]:
    source = tokenizer or folder
    vocabulary = [source if source.is_file() else source / "tokenizer.json"]
    if not vocabulary[0].exists():
        vocabulary = [source / name for name in older_vocabulary]
    configs = [folder / "config.json"]
    if (scheme := read_scheme(folder)) and scheme.side_file:
        configs.append(folder / scheme.side_file)
    return [file for file in (*_own_weight_files(folder), *configs, *vocabulary) if file.exists()]


def _combine(digest: Callable[[Path], str], files: list[Path], quantize: str | None) -> str:
    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        parts = [*pool.map(digest, files), *([quantize] if quantize else [])]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]
