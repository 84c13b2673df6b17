"""Reads tensors from safetensors files, one at a time."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from headrace.models.files import weight_files
from headrace.protocol.errors import StartupError


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        for file in weight_files(folder):
            try:
                with safe_open(file, "pt") as tensors:
                    self._files |= dict.fromkeys(tensors.keys(), file)
            except SafetensorError as error:
                raise StartupError(f"{file} is damaged: {error}") from None
            except OSError as error:
                raise StartupError(f"{file} cannot be read: {error}") from None

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """The kernels trust the config's sizes, so each tensor is checked against them."""
        if name not in self._files:
            raise StartupError(f"The weights in {self._folder} have no tensor {name}.")
        # Opened anew each time, so that the pages already packed do not stay mapped.
        with safe_open(self._files[name], "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"Tensor {name} has shape {tuple(tensor.shape)}, but config.json implies {shape}."
            )
        if not tensor.is_floating_point():
            dtype = str(tensor.dtype).removeprefix("torch.")
            raise StartupError(f"Tensor {name} is {dtype}; Headrace needs unquantized weights.")
        return tensor
