"""From a sequence's logits to its next token: bias, penalties, the grammar, the draw and logprobs."""

from typing import NamedTuple

import numpy as np
import torch

from headrace.engine.sequence import Sequence
from headrace.ops.interface import Device
from headrace.ops.sampling import INVALID_LOGITS, Draw, draw_key
from headrace.protocol.spec import SamplingParams

_GREEDY_BELOW = 1e-5
LARGEST_FACTOR = 1e18  # of a temperature or a penalty: beyond it, float32 could overflow into a NaN
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Logprobs(NamedTuple):
    """Of the model's own distribution, before bias, penalties and filters."""

    chosen: float
    top: list[tuple[int, float]]


class Sampled(NamedTuple):
    token_id: int
    logprobs: Logprobs | None


def sample(backend: Device, logits: torch.Tensor, sequences: list[Sequence]) -> list[Sampled]:
    """Changes `logits`. A row is handled alone wherever torch sums, so the batch changes no bit."""
    if not sequences:
        return []
    raw: dict[int, torch.Tensor] = {}
    draws = []
    for row, sequence in enumerate(sequences):
        params = sequence.sampling
        if params.logprobs is not None:
            raw[row] = log_softmax(logits[row])
        if params.logit_bias:
            logits[row, list(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
        if params.repetition_penalty != 1:
            _penalize_repeats(logits[row], sequence)
        if (params.presence_penalty or params.frequency_penalty) and sequence.num_generated:
            _penalize_counts(logits[row], sequence)
        if sequence.constraint:
            sequence.constraint.mask(logits[row])
        draws.append(draw_at(params, len(sequence.token_ids), logits.shape[1]))

    results = []
    for row, token_id in enumerate(backend.sample(logits, draws)):
        logprobs = None
        if row in raw and token_id != INVALID_LOGITS:
            logprobs = read_logprobs(raw[row], token_id, sequences[row].sampling.logprobs or 0)
        results.append(Sampled(token_id, logprobs))
    return results


def draw_at(params: SamplingParams, position: int, vocab_size: int) -> Draw:
    temperature = min(params.temperature, LARGEST_FACTOR) if params.temperature >= _GREEDY_BELOW else 0.0
    key = draw_key(params.seed, position) if temperature else 0
    return Draw(key, temperature, params.top_p, params.min_p, min(params.top_k, vocab_size))


def log_softmax(logits: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(0).nan_to_num_(_LOWEST_LOGPROB).clamp_(min=_LOWEST_LOGPROB)


def read_logprobs(row: torch.Tensor, token_id: int, num_top: int) -> Logprobs:
    values, ids = row.topk(min(num_top, len(row)))
    return Logprobs(float(row[token_id]), list(zip(ids.tolist(), values.tolist(), strict=True)))


def _penalize_repeats(logits: torch.Tensor, sequence: Sequence) -> None:
    """As in transformers, the prompt counts."""
    ids = torch.from_numpy(np.array(sequence.token_ids)).to(logits.device)
    penalty = min(max(sequence.sampling.repetition_penalty, 1 / LARGEST_FACTOR), LARGEST_FACTOR)
    seen = logits[ids]
    logits[ids] = torch.where(seen > 0, seen / penalty, seen * penalty)


def _penalize_counts(logits: torch.Tensor, sequence: Sequence) -> None:
    """As in OpenAI's API, only the output counts."""
    ids, counts = np.unique(sequence.token_ids[sequence.num_prompt_tokens :], return_counts=True)
    penalties = counts * sequence.sampling.frequency_penalty + sequence.sampling.presence_penalty
    logits[torch.from_numpy(ids).to(logits.device)] -= torch.from_numpy(penalties).to(logits)
