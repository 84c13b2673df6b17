"""Idefics3 and SmolVLM: a grid of square tiles, then the whole image as one more."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from PIL import Image

from headrace.models.images.interface import Encode, Grid, Json, positive

if TYPE_CHECKING:
    from torch import Tensor

    from headrace.models.images.tower import Tower


class Idefics3:
    has_mrope = False

    def __init__(self, config: Json, processor: Json) -> None:
        self.token_id: int = config["image_token_id"]
        self.marker = [self.token_id]
        self._tile_size = positive(processor["max_image_size"], "longest_edge")
        self._longest_edge = positive(processor["size"], "longest_edge")
        self._splits = processor["do_image_splitting"]
        self._mean, self._deviation = processor["image_mean"], processor["image_std"]
        token_size = positive(config["vision_config"], "patch_size") * positive(config, "scale_factor")
        self._tokens_per_tile = (self._tile_size // token_size) ** 2

    def grid(self, width: int, height: int, low_detail: bool) -> Grid:
        """Of tiles. It is empty where the whole image is the only one."""
        columns, rows = (-(-edge // self._tile_size) for edge in self._scaled_size(width, height))
        return Grid(0, 0) if low_detail or not self._splits or rows * columns == 1 else Grid(rows, columns)

    def num_tokens(self, grid: Grid) -> int:
        return (grid.rows * grid.columns + 1) * self._tokens_per_tile

    def placeholder(self, grid: Grid, tokenize: Callable[[str], list[int]]) -> list[int]:
        edge, tile = "<fake_token_around_image>", "<image>" * self._tokens_per_tile
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(grid.columns)) + "\n"
            for row in range(grid.rows)
        ]
        return tokenize("".join(lines) + "\n" * bool(grid.rows) + f"{edge}<global-img>{tile}{edge}")

    def pieces(self, image: Image.Image, grid: Grid) -> list[Image.Image]:
        size, (rows, columns) = self._tile_size, grid
        image = image.resize(self._scaled_size(*image.size), Image.Resampling.LANCZOS)
        if rows:
            image = image.resize((columns * size, rows * size), Image.Resampling.LANCZOS)
        corners = [(column * size, row * size) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((x, y, x + size, y + size)) for x, y in corners]
        return [*tiles, image.resize((size, size), Image.Resampling.LANCZOS)]

    def load(self, tower: "Tower") -> Encode:
        vision = tower.module("vision_model", "Idefics3VisionTransformer", tower.config.vision_config)
        connector = tower.module("connector", "Idefics3Connector", tower.config)

        def encode(tile: Image.Image) -> list["Tensor"]:
            pixels = tower.pixels(tile, self._mean, self._deviation).to(tower.dtype).permute(2, 0, 1)
            return [connector(vision(pixel_values=pixels[None]).last_hidden_state)[0]]

        return encode

    def _scaled_size(self, width: int, height: int) -> tuple[int, int]:
        long, aspect = self._longest_edge, width / height
        short = int(long / aspect if aspect >= 1 else long * aspect)
        short = max(short + short % 2, 1)
        return (long, short) if aspect >= 1 else (short, long)
