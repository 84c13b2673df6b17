"""What a kind of image model provides. The gateway uses all but `pieces` and `load`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from PIL import Image

if TYPE_CHECKING:
    from torch import Tensor

    from headrace.models.images.tower import Tower

Json = dict[str, Any]
# From a piece to the embeddings of its tokens, in the parts of `Ops.insert_embeddings`.
Encode = Callable[[Image.Image], list["Tensor"]]


class Grid(NamedTuple):
    """How an image is divided, in the model's own unit. A stream's record keeps it."""

    rows: int
    columns: int


class ImageModel(Protocol):
    token_id: int  # in a placeholder, each of these takes a row of the embeddings
    marker: list[int]  # what a chat template writes for an image. It has `token_id` once
    has_mrope: bool  # the grid is one of tokens, whose rotary positions are their rows and columns

    def grid(self, width: int, height: int, low_detail: bool) -> Grid:
        """Raises InvalidRequestError."""

    def num_tokens(self, grid: Grid) -> int:
        """Of embeddings."""

    def placeholder(self, grid: Grid, tokenize: Callable[[str], list[int]]) -> list[int]:
        """What the marker's `token_id` grows into."""

    def pieces(self, image: Image.Image, grid: Grid) -> list[Image.Image]:
        """Resized for the vision tower, which takes each alone."""

    def load(self, tower: "Tower") -> Encode: ...


class TextOnlyError(Exception):
    """Says why a model takes no images here."""


def positive(settings: Json, name: str) -> int:
    value = settings[name]
    if not isinstance(value, int) or value <= 0:
        raise ValueError(f"{name} must be a positive whole number")
    return value
