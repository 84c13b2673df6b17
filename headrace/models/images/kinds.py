"""Which models take images."""

from collections.abc import Callable
from pathlib import Path

from headrace.models.files import read_json
from headrace.models.images import gemma4, idefics3, qwen
from headrace.models.images.interface import ImageModel, Json, TextOnlyError
from headrace.protocol.errors import StartupError

# By the model's type. Each is made from config.json and the image processor's config.
_KINDS: dict[str, Callable[[Json, Json], ImageModel]] = {
    "idefics3": idefics3.Idefics3,
    "gemma4": gemma4.Gemma4,
    **dict.fromkeys(qwen.TOWERS, qwen.Qwen),
}


def read_processor_config(folder: Path) -> Json:
    nested = read_json(folder / "processor_config.json").get("image_processor")
    return nested or read_json(folder / "preprocessor_config.json")


def read_image_model(folder: Path) -> ImageModel:
    """Raises TextOnlyError."""
    config = read_json(folder / "config.json")
    kind = _KINDS.get(str(config.get("model_type")))
    if not (kind and config.get("vision_config")):
        raise TextOnlyError("this model reads only text here")
    if not (processor := read_processor_config(folder)):
        raise TextOnlyError("this model's files lack the image processor's config, preprocessor_config.json")
    try:
        return kind(config, {name: value for name, value in processor.items() if value is not None})
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        cause = f"they lack {error}" if isinstance(error, KeyError) else error
        raise StartupError(
            f"The config and the image processor's in {folder} are not usable: {cause}."
        ) from None
