"""Turns the pieces of an image into the text model's input embeddings."""

from pathlib import Path

import torch
from PIL import Image

from headrace.models.images.interface import ImageModel
from headrace.models.images.tower import Tower
from headrace.ops.select import torch_dtype
from headrace.protocol.errors import StartupError, StreamError


class ImageEncoder:
    """Safe to share between threads. A piece is encoded alone, so nothing else changes its bits.

    `dtype` is the setting, which applies on a GPU. A CPU encodes in float32.
    """

    def __init__(self, folder: Path, model: ImageModel, device: str = "cpu", dtype: str = "auto") -> None:
        self.model = model
        dtype = "float32" if device == "cpu" else torch_dtype("cuda", device, dtype)
        try:
            self._encode = model.load(Tower(folder, device, getattr(torch, dtype)))
        except torch.OutOfMemoryError:
            raise StartupError("The vision tower's weights do not fit the GPU.") from None

    @torch.no_grad()
    def encode(self, piece: Image.Image) -> torch.Tensor:
        """[tokens, parts * hidden size], in the host's memory: the KV cache has taken a GPU's."""
        try:
            return torch.cat(self._encode(piece), dim=1).cpu()
        except torch.OutOfMemoryError:
            message = 'The GPU has no room to encode an image. Send a smaller one, or `detail: "low"`.'
            raise StreamError(message, code="out_of_memory") from None
