"""The registry: the models, weights and adapters that a cluster serves now. Only the manager writes it."""

from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import Any, Literal

import orjson

from headrace.protocol.errors import HeadraceError

REGISTRY_VERSION = 1
MAIN_MODEL = ""  # the key of `--model`. Any other model's key is its name
FIRST_WEIGHTS = ""  # the key of the weights that a model's settings name

# Requests are admitted only while a model is serving.
ModelState = Literal["starting", "serving", "falling_asleep", "asleep", "leaving"]


def pool_id(cluster_id: str, model: str) -> str:
    """Stands for a model's replicas in the names of keys and of Serve applications."""
    return f"{cluster_id}-{blake2b(model.encode(), digest_size=6).hexdigest()}" if model else cluster_id


@dataclass(frozen=True, slots=True)
class Files:
    """An adapter, or a version of a model's weights. The object store has a copy under `key`."""

    key: str
    stamps: dict[str, list[int]]  # by name: the size, and when it was last written
    folder: str = ""  # none for weights that were uploaded

    @classmethod
    def in_folder(cls, key: str, folder: Path, names: list[str]) -> "Files":
        return cls(key, {name: _stamp(folder / name) for name in names}, str(folder))

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.stamps.values())

    def are_on_disk(self) -> bool:
        """On this node, and as they were. A trainer may have replaced them since."""
        try:
            return bool(self.folder) and self == self.in_folder(
                self.key, Path(self.folder), list(self.stamps)
            )
        except OSError:
            return False


@dataclass(slots=True)
class ModelRecord:
    entry: dict[str, Any] = field(default_factory=dict)  # as in the setting `models`; none for the main model
    state: ModelState = "serving"
    added: int = 0  # the revision that added it
    sleep_level: int = 1
    fingerprint: str = ""  # of its first weights, once it has others. It goes on naming the model's replicas
    weights: str = FIRST_WEIGHTS
    weight_version: str = "0"
    num_updates: int = 0
    proposed: str | None = None  # weights that the replicas are reading, and that no stream has yet
    retired: list[str] = field(default_factory=list)  # weights that open streams may have, oldest first
    adapters: dict[str, str] = field(default_factory=dict)  # each name's key
    files: dict[str, Files] = field(default_factory=dict)  # by key, for all that a stream may have


@dataclass(slots=True)
class Registry:
    models: dict[str, ModelRecord] = field(default_factory=dict)  # by key
    revision: int = 0
    v: int = REGISTRY_VERSION

    def to_json(self) -> bytes:
        return orjson.dumps(self)

    @classmethod
    def from_json(cls, text: bytes) -> "Registry":
        stored = orjson.loads(text)
        if stored["v"] != REGISTRY_VERSION:
            raise HeadraceError(f"The registry has version {stored['v']}, which this release cannot read.")
        models = {key: ModelRecord(**_known(ModelRecord, fields)) for key, fields in stored["models"].items()}
        for key, fields in stored["models"].items():
            models[key].files = {name: Files(**_known(Files, each)) for name, each in fields["files"].items()}
        return cls(models, stored["revision"])


def _known(kind: type, fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name in kind.__annotations__}


def _stamp(file: Path) -> list[int]:
    facts = file.stat()
    return [facts.st_size, facts.st_mtime_ns]
