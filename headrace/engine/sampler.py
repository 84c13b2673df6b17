"""The host's part of sampling. The device does the rest, as `ops/sampling.py` defines it."""

import numpy as np

from headrace.engine.readout import PromptScores
from headrace.engine.sequence import Sequence
from headrace.engine.slots import Slots
from headrace.ops import sampling
from headrace.ops.batch import Ints
from headrace.ops.table import IN_PROMPT, PER_OUTPUT, STATE

_GREEDY_BELOW = 1e-5
_LARGEST_FACTOR = 1e18  # of a temperature or a penalty: beyond it, float32 could overflow into a NaN

SlotContent = dict[str, Ints]  # a slot's rows, by the name of their tensor in `SlotTable`


def describe(sequence: Sequence, tokens: Ints, vocab_size: int) -> SlotContent:
    """What the device needs of a sequence that joins. `tokens` is its own copy of them."""
    params, states = sequence.sampling, np.zeros(1, STATE)
    state, content = states[0], {"states": states.view(np.int32), "tokens": tokens}
    state["length"], state["seed"] = len(tokens), sampling.mix(params.seed)
    state["rotary_shift"], state["adapter"] = sequence.rotary_shift, sequence.adapter
    if params.temperature >= _GREEDY_BELOW:
        state["temperature"] = min(params.temperature, _LARGEST_FACTOR)
    state["top_k"] = params.top_k if 0 < params.top_k < vocab_size else 0
    state["top_p"], state["min_p"] = params.top_p, params.min_p
    state["repetition_penalty"] = min(max(params.repetition_penalty, 1 / _LARGEST_FACTOR), _LARGEST_FACTOR)
    state["presence_penalty"], state["frequency_penalty"] = params.presence_penalty, params.frequency_penalty
    state["has_bias"], state["wants_logprobs"] = bool(params.logit_bias), params.logprobs is not None
    if sampling.has_penalty(state):
        counts = content["counts"] = np.zeros(vocab_size, np.int32)
        counts[tokens[: sequence.num_prompt_tokens]] = IN_PROMPT
        np.add.at(counts, tokens[sequence.num_prompt_tokens :], PER_OUTPUT)
    if params.logit_bias:
        biases = np.zeros(vocab_size, np.float32)
        biases[list(params.logit_bias)] = list(params.logit_bias.values())
        content["biases"] = biases.view(np.int32)
    return content


def num_top(slots: Slots, vocab_size: int) -> int | None:
    """The most alternatives that a slot wants beside a logprob. None if nobody wants logprobs."""
    scored = [each.num_top for each in slots.readouts.values() if isinstance(each, PromptScores)]
    wanted = [*slots.num_logprobs.values(), *scored]
    return min(max(wanted), vocab_size) if wanted else None
