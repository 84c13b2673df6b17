"""What is read from a prompt's rows as they are computed: its logprobs, or its embedding."""

from abc import ABC, abstractmethod

import torch

from headrace.engine.sampler import Logprobs, log_softmax, read_logprobs


class Readout(ABC):
    """Still needs the rows of the positions from `start` up to `end`."""

    hidden = False  # hidden states, not logits

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end

    @property
    def is_done(self) -> bool:
        return self.start >= self.end

    def read(self, rows: torch.Tensor, end: int) -> None:
        """`rows` are those of the positions just before `end`. After a preemption it has seen some."""
        first = end - len(rows)
        while self.start < min(end, self.end):
            self._take(rows[self.start - first])
            self.start += 1

    @abstractmethod
    def _take(self, row: torch.Tensor) -> None: ...


class PromptScores(Readout):
    def __init__(self, prompt_ids: list[int], num_top: int) -> None:
        super().__init__(0, len(prompt_ids) - 1)
        self._prompt_ids, self._num_top = prompt_ids, num_top
        self.logprobs: list[Logprobs] = []  # from the second token on

    def _take(self, row: torch.Tensor) -> None:
        self.logprobs.append(read_logprobs(log_softmax(row), self._prompt_ids[self.start + 1], self._num_top))


class PromptEmbedding(Readout):
    hidden = True

    def __init__(self, num_tokens: int, pooling: str) -> None:
        spans = {"mean": (0, num_tokens), "cls": (0, 1), "lasttoken": (num_tokens - 1, num_tokens)}
        super().__init__(*spans[pooling])
        self._count = self.end - self.start
        self._sum = torch.zeros(1, dtype=torch.float64)

    @property
    def vector(self) -> torch.Tensor:
        return (self._sum / self._count).float()

    def _take(self, row: torch.Tensor) -> None:
        self._sum = self._sum + row.cpu()
