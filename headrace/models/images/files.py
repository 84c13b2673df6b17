"""Decodes an image's file."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageOps, UnidentifiedImageError

from headrace.protocol.errors import InvalidRequestError

MAX_PIXELS = 50_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the stricter


def stored_size(data: bytes) -> tuple[int, int]:
    """Width and height, from the header alone. A photo may yet be turned on its side."""
    with _opened(data) as file:
        return file.size


def open_image(data: bytes) -> Image.Image:
    """Upright, in RGB, with white behind whatever is transparent."""
    with _opened(data) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16"):  # converting it would clip, not scale
            image = image.convert("I").point(lambda value: value / 257).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        file = Image.open(io.BytesIO(data), formats=_FORMATS)
        if file.width * file.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield file
    except Image.DecompressionBombError:
        raise InvalidRequestError(f"An image may have {MAX_PIXELS:,} pixels at most.", "images") from None
    except UnidentifiedImageError:
        raise InvalidRequestError(f"An image must be one of {', '.join(_FORMATS)}.", "images") from None
    except Exception as error:  # decoders raise many kinds
        raise InvalidRequestError(f"An image is damaged: {error}", "images") from None
