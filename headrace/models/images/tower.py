"""Loads transformers' own vision modules from a checkpoint, and makes their inputs."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.initialization import no_init_weights

from headrace.models.checkpoint import Checkpoint
from headrace.models.config import Config, read_whole_config
from headrace.models.formats.stored import Stored
from headrace.ops.quantized import dense


class Tower:
    def __init__(self, folder: Path, device: str, dtype: torch.dtype) -> None:
        self.config, self.dtype = read_whole_config(folder), dtype
        self.config.vision_config._attn_implementation = "sdpa"
        self._checkpoint, self._device = Checkpoint(folder), device

    def module(self, prefix: str, class_name: str, *configs: Config) -> Any:
        """An instance of that class of the model's code, with the weights under `prefix`."""
        model_type = self.config.model_type
        code = import_module(f"transformers.models.{model_type}.modeling_{model_type}")
        with no_init_weights():  # the meta device would also lose the rotary frequencies, which no file has
            module = getattr(code, class_name)(*configs)
        weights = {
            name: self._read(f"{prefix}.{name}", *blank.shape).to(self._device, self.dtype, copy=True)
            for name, blank in module.state_dict().items()
        }
        module.load_state_dict(weights, assign=True)
        return module.to(self._device).eval()

    def _read(self, name: str, *shape: int) -> torch.Tensor:
        """transformers' modules multiply plain tensors, so a quantized matrix is expanded."""
        if name.endswith(".weight") and len(shape) == 2:
            return dense(Stored(self._checkpoint, name.removesuffix(".weight"), shape[0], shape[1]).load())
        return self._checkpoint.read(self._checkpoint.find(name), *shape)

    def pixels(
        self, image: Image.Image, mean: Sequence[float] | float = 0, deviation: Sequence[float] | float = 1
    ) -> torch.Tensor:
        """float32 [height, width, channels]. They travel to the device as bytes."""
        levels = (np.arange(256)[:, None].repeat(3, axis=1) / 255 - mean) / deviation
        table = torch.from_numpy(levels).to(self._device, torch.float32)
        values = torch.from_numpy(np.array(image)).to(self._device).int()
        return table[values, torch.arange(3, dtype=torch.int32, device=self._device)]

    def integers(self, rows: list[list[int]]) -> torch.Tensor:
        return torch.tensor(rows, device=self._device)
