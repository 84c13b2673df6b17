"""The tables of the rotary embedding."""

from typing import TYPE_CHECKING

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headrace.protocol.errors import StartupError

if TYPE_CHECKING:
    from headrace.models.config import Config

_FIXED_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
_ROWS_AT_ONCE = 8192  # in float64


def short_context(config: "Config", max_model_len: int) -> int:
    """The length up to which LongRoPE has its short factors. 0 where one set serves every length."""
    stated = getattr(config, "rope_parameters", None) or {}
    sets = [stated] if "rope_type" in stated else [each for each in stated.values() if isinstance(each, dict)]
    lengths = {each["original_max_position_embeddings"] for each in sets if each["rope_type"] == "longrope"}
    if len(lengths) > 1 or min(lengths, default=1) <= 0:
        raise StartupError("Rotary scaling 'longrope' needs one positive original_max_position_embeddings.")
    return next((int(length) for length in lengths if length < max_model_len), 0)


def rotary_table(config: "Config", layer_type: str, is_partial: bool, max_model_len: int) -> torch.Tensor:
    """The rows of the short context, if there is one, and then those of the whole context."""
    lengths = filter(None, (short_context(config, max_model_len), max_model_len))
    return torch.cat([_rows(config, layer_type, is_partial, length) for length in lengths])


def _rows(config: "Config", layer_type: str, is_partial: bool, length: int) -> torch.Tensor:
    """With the factors for a sequence of `length`."""
    parameters = config.rope_parameters.get(layer_type, config.rope_parameters)
    kind = parameters["rope_type"]
    if kind not in _FIXED_TYPES:
        raise StartupError(f"Rotary scaling {kind!r} is not supported; these are: {', '.join(_FIXED_TYPES)}.")
    size = config.head_dim
    if is_partial:
        size = int(size * parameters.get("partial_rotary_factor", 1))
    if kind == "default":
        frequencies, factor = 1 / parameters["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0
    else:
        own = {"layer_type": layer_type} if layer_type in config.rope_parameters else {}
        frequencies, factor = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, **own)
    if 2 * len(frequencies) != size or size > config.head_dim:
        raise StartupError(
            f"The rotary embedding covers {2 * len(frequencies)} values of a head, "
            f"not {min(size, config.head_dim)}."
        )
    table = torch.empty(length, size)
    for positions in torch.arange(length).split(_ROWS_AT_ONCE):
        angles = torch.outer(positions.float(), frequencies).double()
        table[positions] = (torch.cat([angles.cos(), angles.sin()], dim=1) * float(factor)).float()
    return table


def sectioned_axes(sections: list[int], count: int) -> torch.Tensor:
    """Time, height and width each take a run of the `count` frequencies."""
    if sum(sections) != count:
        raise StartupError(f"mrope_section {sections} does not add up to the {count} rotary frequencies.")
    return (torch.arange(len(sections)) % 3).repeat_interleave(torch.tensor(sections))


def interleaved_axes(sections: list[int], count: int) -> torch.Tensor:
    """They take turns, until height and width have had their number."""
    axes = torch.zeros(count, dtype=torch.int64)
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    return axes
