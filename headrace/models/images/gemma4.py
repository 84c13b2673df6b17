"""Gemma 4: every image is scaled to one budget of tokens, and a square of patches is a token."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from PIL import Image

from headrace.models.images.interface import Encode, Grid, Json, TextOnlyError, positive

if TYPE_CHECKING:
    from torch import Tensor

    from headrace.models.images.tower import Tower

_PROCESSOR_DEFAULTS: Json = {
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "max_soft_tokens": 280,
    "resample": Image.Resampling.BICUBIC,
    "do_normalize": False,
}
_LOW_DETAIL_TOKENS = 70  # the least budget that the processor has


class Gemma4:
    has_mrope = False

    def __init__(self, config: Json, processor: Json) -> None:
        if config["text_config"].get("use_bidirectional_attention"):
            raise TextOnlyError(
                "this model's image tokens attend both ways (use_bidirectional_attention), "
                "while Headrace's attention is causal"
            )
        self.token_id: int = config["image_token_id"]
        self.marker = [self.token_id]
        self._begin_id, self._end_id = config["boi_token_id"], config["eoi_token_id"]
        processor = _PROCESSOR_DEFAULTS | processor
        self._patch_size = positive(processor, "patch_size")
        self._token_size = self._patch_size * positive(processor, "pooling_kernel_size")
        self._max_tokens = positive(processor, "max_soft_tokens")
        self._resampling = Image.Resampling(processor["resample"])
        self._normal = (processor["image_mean"], processor["image_std"]) if processor["do_normalize"] else ()

    def grid(self, width: int, height: int, low_detail: bool) -> Grid:
        """Of tokens: the largest of the image's shape that is within the budget."""
        budget = min(self._max_tokens, _LOW_DETAIL_TOKENS) if low_detail else self._max_tokens
        scale = math.sqrt(budget * self._token_size**2 / (width * height))
        rows, columns = (math.floor(scale * edge / self._token_size) for edge in (height, width))
        if not rows:
            return Grid(1, min(width // height, budget))
        if not columns:
            return Grid(min(height // width, budget), 1)
        return Grid(rows, columns)

    def num_tokens(self, grid: Grid) -> int:
        return grid.rows * grid.columns

    def placeholder(self, grid: Grid, tokenize: Callable[[str], list[int]]) -> list[int]:
        return [self._begin_id, *[self.token_id] * self.num_tokens(grid), self._end_id]

    def pieces(self, image: Image.Image, grid: Grid) -> list[Image.Image]:
        size = grid.columns * self._token_size, grid.rows * self._token_size
        return [image.resize(size, self._resampling)]

    def load(self, tower: "Tower") -> Encode:
        configs = tower.config.vision_config, tower.config.text_config
        vision = tower.module("vision_tower", "Gemma4VisionModel", tower.config.vision_config)
        projection = tower.module("embed_vision", "Gemma4MultimodalEmbedder", *configs)

        def encode(image: Image.Image) -> list["Tensor"]:
            split = (-1, self._patch_size)
            # [rows, columns, pixels down, pixels across, channels]
            patches = (
                tower.pixels(image, *self._normal).unflatten(1, split).unflatten(0, split).transpose(1, 2)
            )
            rows, columns = patches.shape[:2]
            positions = tower.integers([[x, y] for y in range(rows) for x in range(columns)])
            output = vision(patches.reshape(1, rows * columns, -1), pixel_position_ids=positions[None])
            return [projection(output.last_hidden_state)]

        return encode
