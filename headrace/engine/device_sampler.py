"""What `sampler.py` does, for all rows together on the device, and with one copy to the host."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.engine.sampler import LARGEST_FACTOR, Logprobs, Sampled, draw_at, log_softmax
from headrace.engine.sequence import Sequence
from headrace.ops.cuda.layout import upload
from headrace.ops.cuda.sampling import draw
from headrace.ops.sampling import INVALID_LOGITS


class Sampling:
    """Queues its work, and changes `logits`. Only `read` waits for the device."""

    def __init__(self, logits: Tensor, sequences: list[Sequence]) -> None:
        self._tops = {
            row: min(each.sampling.logprobs, logits.shape[1])
            for row, each in enumerate(sequences)
            if each.sampling.logprobs is not None
        }
        # Each alone and from a copy, since a row's alignment decides the order of torch's sum.
        raw = [log_softmax(logits[row].clone()) for row in self._tops]
        _adjust(logits, sequences)
        _mask(logits, sequences)
        draws = [draw_at(each.sampling, len(each.token_ids), logits.shape[1]) for each in sequences]
        self.token_ids = draw(logits, draws)

        parts = [self.token_ids]
        for (row, count), logprobs in zip(self._tops.items(), raw, strict=True):
            parts += [logprobs[self.token_ids[row : row + 1]], *logprobs.topk(count)]
        self._numbers = torch.cat([part.double() for part in parts]).to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if logits.is_cuda else None

    def read(self) -> list[Sampled]:
        if self._copied:
            self._copied.synchronize()
        numbers, at = self._numbers.tolist(), len(self.token_ids)
        results = [Sampled(int(token_id), None) for token_id in numbers[:at]]
        for row, count in self._tops.items():
            chosen, *top = numbers[at : (at := at + 1 + 2 * count)]
            if results[row].token_id != INVALID_LOGITS:
                pairs = list(zip(map(int, top[count:]), top[:count], strict=True))
                results[row] = results[row]._replace(logprobs=Logprobs(chosen, pairs))
        return results


def _adjust(logits: Tensor, sequences: list[Sequence]) -> None:
    """Bias, then the repetition penalty, then the others."""
    biases, repeats, counts = [], [], []
    for row, sequence in enumerate(sequences):
        params = sequence.sampling
        if params.logit_bias:
            biases.append(_entries(row, list(params.logit_bias), list(params.logit_bias.values())))
        if params.repetition_penalty != 1:
            factor = min(max(params.repetition_penalty, 1 / LARGEST_FACTOR), LARGEST_FACTOR)
            repeats.append(_entries(row, np.unique(sequence.token_ids), factor))
        if (params.presence_penalty or params.frequency_penalty) and sequence.num_generated:
            ids, times = np.unique(sequence.token_ids[sequence.num_prompt_tokens :], return_counts=True)
            counts.append(_entries(row, ids, -times * params.frequency_penalty - params.presence_penalty))
    for entries in filter(None, (biases, repeats, counts)):
        rows, ids, amounts = upload(np.concatenate(entries, axis=1), logits.device)
        at, amounts = (rows.long(), ids.long()), amounts.float()
        old = logits[at]
        logits[at] = (
            torch.where(old > 0, old / amounts, old * amounts) if entries is repeats else old + amounts
        )


def _entries(row: int, ids: Any, amounts: Any) -> Any:
    return np.stack(np.broadcast_arrays(float(row), ids, amounts))


def _mask(logits: Tensor, sequences: list[Sequence]) -> None:
    masks = {row: each.constraint.allowed() for row, each in enumerate(sequences) if each.constraint}
    if masks:
        device, size = logits.device, logits.shape[1]
        packed = upload(np.stack([each[: -(-size // 8)] for each in masks.values()]), device)
        bits = packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=device) & 1
        rows = upload(np.array(list(masks)), device)
        logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, :size] == 0, -torch.inf)
