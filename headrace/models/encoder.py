"""A model that only embeds."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel

from headrace.models.checkpoint import load_pretrained
from headrace.models.pooling import read_pooling


class TextEncoder:
    def __init__(self, folder: Path) -> None:
        self._mode = read_pooling(folder).mode
        self._model = load_pretrained(AutoModel, folder, "cpu", "float32")
        self._padding = getattr(self._model.config, "pad_token_id", None) or 0

    @torch.no_grad()
    def embed(self, inputs: list[list[int]]) -> NDArray[np.float32]:
        """[input, size], not normalized."""
        ids = pad_sequence(list(map(torch.tensor, inputs)), batch_first=True, padding_value=self._padding)
        lengths = torch.tensor(list(map(len, inputs)))
        mask = torch.arange(ids.shape[1]) < lengths[:, None]
        states: torch.Tensor = self._model(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        if self._mode == "mean":
            return (states.masked_fill(~mask[..., None], 0).sum(1) / lengths[:, None]).numpy()
        return states[torch.arange(len(inputs)), 0 if self._mode == "cls" else lengths - 1].numpy()
