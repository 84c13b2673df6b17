"""What a model's sentence-transformers files say about its embeddings. Needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from headrace.models.files import read_json
from headrace.protocol.errors import StartupError

_FLAGS = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True, slots=True)
class Pooling:
    mode: str  # mean, cls or lasttoken
    size: int | None
    max_tokens: int


def read_pooling(folder: Path) -> Pooling:
    """A model without those files gets the mean."""
    if dense := next(folder.glob("[0-9]_Dense"), None):
        raise StartupError(f"{folder} has a {dense.name} module after its pooling, which is not supported.")
    file = next(folder.glob("[0-9]_Pooling/config.json"), None)
    stated = read_json(file) if file else {}
    modes = [_FLAGS.get(name, name) for name, on in stated.items() if name.startswith("pooling_mode_") and on]
    mode = stated.get("pooling_mode") or "+".join(modes) or "mean"
    if mode not in _FLAGS.values():
        raise StartupError(f"{file} asks for the pooling {mode}; these work: {', '.join(_FLAGS.values())}.")

    config = read_json(folder / "config.json")
    config = config.get("text_config") or config
    limits = (
        read_json(folder / "sentence_bert_config.json").get("max_seq_length"),
        read_json(folder / "tokenizer_config.json").get("model_max_length"),
        config.get("max_position_embeddings") or config.get("n_positions"),
    )
    size = config.get("hidden_size") or config.get("dim") or config.get("n_embd")
    return Pooling(mode, size, int(min(filter(None, limits), default=512)))
