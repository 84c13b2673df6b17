"""From a sequence's logits to its next token: bias, penalties, the draw and logprobs."""

from typing import NamedTuple

import numpy as np
import torch

from headrace.engine.sequence import Sequence
from headrace.ops.interface import Backend
from headrace.ops.sampling import INVALID_LOGITS, Draw, draw_key

_GREEDY_BELOW = 1e-5
_LARGEST_FACTOR = 1e18  # of a temperature or a penalty: beyond it, float32 could overflow into a NaN
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Logprobs(NamedTuple):
    """Of the model's own distribution, before bias, penalties and filters."""

    chosen: float
    top: list[tuple[int, float]]


class Sampled(NamedTuple):
    token_id: int
    logprobs: Logprobs | None


def sample(backend: Backend, logits: torch.Tensor, sequences: list[Sequence]) -> list[Sampled]:
    """Changes `logits`. A row is handled alone wherever torch sums, so the batch changes no bit."""
    if not sequences:
        return []
    raw: dict[int, torch.Tensor] = {}
    draws = []
    for row, sequence in enumerate(sequences):
        params = sequence.sampling
        if params.logprobs is not None:
            raw[row] = logits[row].log_softmax(0).clamp_(min=_LOWEST_LOGPROB)
        if params.logit_bias:
            logits[row, list(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
        if params.repetition_penalty != 1:
            _penalize_repeats(logits[row], sequence)
        if (params.presence_penalty or params.frequency_penalty) and sequence.num_generated:
            _penalize_counts(logits[row], sequence)
        temperature = min(params.temperature, _LARGEST_FACTOR) if params.temperature >= _GREEDY_BELOW else 0.0
        key = draw_key(params.seed, len(sequence.token_ids)) if temperature else 0
        draws.append(Draw(key, temperature, params.top_p, params.min_p, min(params.top_k, logits.shape[1])))

    results = []
    for row, token_id in enumerate(backend.sample(logits, draws)):
        logprobs = None
        if row in raw and token_id != INVALID_LOGITS:
            values, ids = raw[row].topk(min(sequences[row].sampling.logprobs or 0, logits.shape[1]))
            logprobs = Logprobs(
                float(raw[row][token_id]), list(zip(ids.tolist(), values.tolist(), strict=True))
            )
        results.append(Sampled(token_id, logprobs))
    return results


def _penalize_repeats(logits: torch.Tensor, sequence: Sequence) -> None:
    """As in transformers, the prompt counts."""
    ids = torch.from_numpy(np.array(sequence.token_ids)).to(logits.device)
    penalty = min(max(sequence.sampling.repetition_penalty, 1 / _LARGEST_FACTOR), _LARGEST_FACTOR)
    seen = logits[ids]
    logits[ids] = torch.where(seen > 0, seen / penalty, seen * penalty)


def _penalize_counts(logits: torch.Tensor, sequence: Sequence) -> None:
    """As in OpenAI's API, only the output counts."""
    ids, counts = np.unique(sequence.token_ids[sequence.num_prompt_tokens :], return_counts=True)
    penalties = counts * sequence.sampling.frequency_penalty + sequence.sampling.presence_penalty
    logits[torch.from_numpy(ids).to(logits.device)] -= torch.from_numpy(penalties).to(logits)
