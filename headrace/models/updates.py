"""Whether a checkpoint can take the place of a running model's weights."""

from pathlib import Path

from torch import Tensor

from headrace.models.checkpoint import Checkpoint, Index
from headrace.models.config import Config
from headrace.protocol.errors import StartupError

# Parts of the names of fields that a trainer may change, and that change no answer.
_OF_TRAINING = (
    "_name_or_path",
    "_token_id",
    "_loss",
    "architectures",
    "auto_map",
    "dropout",
    "dtype",
    "initializer",
    "label",
    "output_",
    "_version",
    "use_cache",
)


class FiniteCheckpoint(Checkpoint):
    """Refuses the weights of a training run that has diverged."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._was_read: set[str] = set()

    def read_raw(self, name: str, *shape: int, part: Index = ()) -> Tensor:
        tensor = super().read_raw(name, *shape, part=part)
        self._was_read.add(name)
        # A sum is one quick pass. It can also overflow, which the slow look then tells apart.
        if tensor.is_floating_point() and not tensor.sum().isfinite() and not tensor.isfinite().all():
            raise StartupError(f"Tensor {name} has a NaN or an infinity.")
        return tensor

    def check_all_were_read(self, spare: set[str]) -> None:
        """Of the decoder's layers. `spare` are the names that the first weights have there."""
        for short, name in self.layer_names().items():
            if name not in self._was_read and short not in spare and "rotary_emb" not in name:
                raise StartupError(f"It is another model: the served one has no place for {name:.200}.")

    def check_all(self) -> None:
        for name in self._files:
            self.read_raw(name, *self.shape(name) or ())


def check_same_model(running: Config, new: Config) -> None:
    ours, theirs = running.to_dict(), new.to_dict()
    for name in sorted({"model_type", "quantization_config"} | (ours.keys() & theirs.keys())):
        if ours.get(name) != theirs.get(name) and not any(part in name for part in _OF_TRAINING):
            raise StartupError(
                f"It is another model: its {name} is {theirs.get(name)!r:.200}, "
                f"and the served one's is {ours.get(name)!r:.200}."
            )


def has_extra_layer(checkpoint: Checkpoint, config: Config) -> bool:
    """Beyond those that the config counts. Some models keep a prediction head there."""
    count = getattr(config.get_text_config(), "num_hidden_layers", 0)
    return checkpoint.find(f"layers.{count}.input_layernorm.weight") in checkpoint
