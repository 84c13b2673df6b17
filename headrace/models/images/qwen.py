"""Qwen2-VL and its successors: an image keeps about its own size, and a square of patches is a token."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from PIL import Image

from headrace.models.images.interface import Encode, Grid, Json, positive
from headrace.protocol.errors import InvalidRequestError

if TYPE_CHECKING:
    from torch import Tensor

    from headrace.models.images.tower import Tower

TOWERS = {
    "qwen2_vl": "Qwen2VisionTransformerPretrainedModel",
    "qwen2_5_vl": "Qwen2_5_VisionTransformerPretrainedModel",
    "qwen3_vl": "Qwen3VLVisionModel",
    "qwen3_vl_moe": "Qwen3VLMoeVisionModel",
    "qwen3_5": "Qwen3_5VisionModel",
    "qwen3_5_moe": "Qwen3_5MoeVisionModel",
}
_PROCESSOR_DEFAULTS: Json = {
    "patch_size": 14,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "resample": Image.Resampling.BICUBIC,
    "do_normalize": True,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_LOW_DETAIL_PIXELS = 512 * 512
_MAX_ASPECT = 200


class Qwen:
    has_mrope = True

    def __init__(self, config: Json, processor: Json) -> None:
        self.token_id: int = config["image_token_id"]
        self.marker = [config["vision_start_token_id"], self.token_id, config["vision_end_token_id"]]
        size = processor.get("size", {})  # its edges are numbers of pixels
        limits = {
            "min_pixels": size.get("shortest_edge", 56 * 56),
            "max_pixels": size.get("longest_edge", 28 * 28 * 1280),
        }
        processor = _PROCESSOR_DEFAULTS | limits | processor
        self._min_pixels = positive(processor, "min_pixels")
        self._max_pixels = positive(processor, "max_pixels")
        self._patch_size = positive(processor, "patch_size")
        self._merge_size = positive(processor, "merge_size")
        self._num_frames = positive(processor, "temporal_patch_size")
        self._token_size = self._patch_size * self._merge_size
        self._resampling = Image.Resampling(processor["resample"])
        self._normal = (processor["image_mean"], processor["image_std"]) if processor["do_normalize"] else ()

    def grid(self, width: int, height: int, low_detail: bool) -> Grid:
        """Of tokens: the nearest to the image's size that is within the processor's limits."""
        if max(width, height) > _MAX_ASPECT * min(width, height):
            message = f"An image of {width} by {height} pixels is over {_MAX_ASPECT} times as long as wide."
            raise InvalidRequestError(message, "images")
        most = min(self._max_pixels, _LOW_DETAIL_PIXELS) if low_detail else self._max_pixels
        least, unit, edges = min(self._min_pixels, most), self._token_size, (height, width)
        nearest = Grid(*(round(edge / unit) for edge in edges))
        num_pixels = self.num_tokens(nearest) * unit**2
        if num_pixels > most:
            shrinkage = math.sqrt(width * height / most)
            return Grid(*(max(math.floor(edge / shrinkage / unit), 1) for edge in edges))
        if num_pixels < least:
            growth = math.sqrt(least / (width * height))
            return Grid(*(math.ceil(edge * growth / unit) for edge in edges))
        return nearest

    def num_tokens(self, grid: Grid) -> int:
        return grid.rows * grid.columns

    def placeholder(self, grid: Grid, tokenize: Callable[[str], list[int]]) -> list[int]:
        return [self.token_id] * self.num_tokens(grid)

    def pieces(self, image: Image.Image, grid: Grid) -> list[Image.Image]:
        size = grid.columns * self._token_size, grid.rows * self._token_size
        return [image.resize(size, self._resampling)]

    def load(self, tower: "Tower") -> Encode:
        vision = tower.module("visual", TOWERS[tower.config.model_type], tower.config.vision_config)

        def encode(image: Image.Image) -> list["Tensor"]:
            shape = [1, image.height // self._patch_size, image.width // self._patch_size]
            patches = self._patches(tower.pixels(image, *self._normal).to(tower.dtype))
            output = vision(patches, grid_thw=tower.integers([shape]))
            return [output.pooler_output, *output.get("deepstack_features", ())]

        return encode

    def _patches(self, pixels: "Tensor") -> "Tensor":
        """A row for each, token by token. The tower reads video, so a patch repeats for each frame."""
        split = (-1, self._merge_size, self._patch_size)
        # [rows, patches down, pixels down, columns, patches across, pixels across, channels]
        pixels = pixels.unflatten(1, split).unflatten(0, split)
        patches = pixels.permute(0, 3, 1, 4, 6, 2, 5).flatten(0, 3)  # [patches, channels, down, across]
        return patches[:, :, None].expand(-1, -1, self._num_frames, -1, -1).flatten(1)
