"""How an image becomes tiles, and how the prompt makes room for them. Needs no torch."""

import io
import warnings
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from headrace.models.files import read_json
from headrace.protocol.errors import InvalidRequestError, StartupError

MAX_PIXELS = 50_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the stricter


def open_image(data: bytes) -> Image.Image:
    """Upright, in RGB, with white behind whatever is transparent."""
    try:
        file = Image.open(io.BytesIO(data), formats=_FORMATS)
        if file.width * file.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16"):  # converting it would clip, not scale
            image = image.convert("I").point(lambda value: value / 257).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Image.DecompressionBombError:
        raise InvalidRequestError(f"An image may have {MAX_PIXELS:,} pixels at most.", "images") from None
    except UnidentifiedImageError:
        raise InvalidRequestError(f"An image must be one of {', '.join(_FORMATS)}.", "images") from None
    except Exception as error:  # decoders raise many kinds
        raise InvalidRequestError(f"An image is damaged: {error}", "images") from None


@dataclass(frozen=True, slots=True)
class Tiling:
    """That of Idefics3 and SmolVLM: a grid of square tiles, then the whole image as one more."""

    image_token_id: int
    tokens_per_tile: int
    tile_size: int
    longest_edge: int
    splits: bool
    mean: list[float]
    deviation: list[float]

    def grid(self, image: Image.Image, low_detail: bool) -> tuple[int, int]:
        """Rows and columns; none where the whole image is the only tile."""
        columns, rows = (-(-edge // self.tile_size) for edge in self._scaled_size(image))
        return (0, 0) if low_detail or not self.splits or rows * columns == 1 else (rows, columns)

    def placeholder(self, rows: int, columns: int) -> str:
        edge, tile = "<fake_token_around_image>", "<image>" * self.tokens_per_tile
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + "\n" * bool(rows) + f"{edge}<global-img>{tile}{edge}"

    def tiles(self, image: Image.Image, rows: int, columns: int) -> list[Image.Image]:
        size = self.tile_size
        image = image.resize(self._scaled_size(image), Image.Resampling.LANCZOS)
        if rows:
            image = image.resize((columns * size, rows * size), Image.Resampling.LANCZOS)
        corners = [(column * size, row * size) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((x, y, x + size, y + size)) for x, y in corners]
        return [*tiles, image.resize((size, size), Image.Resampling.LANCZOS)]

    def _scaled_size(self, image: Image.Image) -> tuple[int, int]:
        long, aspect = self.longest_edge, image.width / image.height
        short = int(long / aspect if aspect >= 1 else long * aspect)
        short = max(short + short % 2, 1)
        return (long, short) if aspect >= 1 else (short, long)


def read_tiling(folder: Path) -> Tiling | None:
    """None for a model that Headrace gives only text."""
    config = read_json(folder / "config.json")
    if config.get("model_type") != "idefics3":
        return None
    processor = read_json(folder / "processor_config.json").get("image_processor") or read_json(
        folder / "preprocessor_config.json"
    )
    try:
        tile_size = processor["max_image_size"]["longest_edge"]
        return Tiling(
            image_token_id=config["image_token_id"],
            tokens_per_tile=(tile_size // config["vision_config"]["patch_size"] // config["scale_factor"])
            ** 2,
            tile_size=tile_size,
            longest_edge=processor["size"]["longest_edge"],
            splits=processor["do_image_splitting"],
            mean=processor["image_mean"],
            deviation=processor["image_std"],
        )
    except KeyError as error:
        raise StartupError(f"The config or preprocessor_config.json in {folder} lacks {error}.") from None
