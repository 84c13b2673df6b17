"""A tiny model's results on a back end or on transformers."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from headrace.engine.runner import Runner
from headrace.ops import probe
from tests.engine.driving import REFERENCE, engine_config, random_ids
from tests.tiny_models import load_with_transformers

# Two prompts of 290 and 135 tokens, run side by side in these pieces: prefill, and decoding across
# the edges of attention's spans at 128 and 256.
PIECES = [(1, 70), (126, 57), (1, 1), (1, 1), (126, 2), (1, 1), (1, 1), (33, 2)]
PROMPTS = [random_ids(sum(counts), seed) for seed, counts in enumerate(zip(*PIECES, strict=True))]
# The largest error of a row, as a share of that row's length.
TOLERANCE = {"float32": 2e-4, "float16": 0.01, "int16": 0.004, "bfloat16": 0.06, "int8": 0.25}


def forward_in_pieces(runner, kind="logits", embeddings=None, adapters=(0, 0)):
    """Every row of both prompts. With `embeddings`, they stand in for every other token."""
    blocks = random.Random(0).sample(range(64), 64)
    tables, starts, rows = [blocks[:32], blocks[32:]], [0, 0], [[], []]
    for counts in PIECES:
        chunks = []
        for i, count in enumerate(counts):
            ids = PROMPTS[i][starts[i] : starts[i] + count]
            shift = runner.info.short_context if len(PROMPTS[i]) > runner.info.short_context else 0
            chunks.append(
                probe.Chunk(ids, starts[i], tables[i], count, rotary_shift=shift, adapter=adapters[i])
            )
            starts[i] += count
        batch = probe.load(runner.table, chunks)
        if embeddings is not None:
            inputs = [pair for each in chunks for pair in enumerate(each.token_ids, each.start)]
            if odd := {row: id for row, (position, id) in enumerate(inputs) if position % 2}:
                batch = replace(
                    batch,
                    embedded_rows=np.array(list(odd), np.int32),
                    embeddings=embeddings[list(odd.values())],
                )
        out = getattr(runner, kind)(batch)
        runner.device.synchronize()
        for kept, piece in zip(rows, out.to("cpu", torch.float32, copy=True).split(counts), strict=True):
            kept.append(piece)
    return torch.cat(rows[0] + rows[1])


def random_embeddings(hidden_size):
    return torch.randn(200, hidden_size, generator=torch.Generator().manual_seed(1))


def runner_results(folder, **settings):
    runner = Runner(folder, engine_config(**settings))
    hidden = forward_in_pieces(runner, "hidden_states")
    return {
        "logits": forward_in_pieces(runner),
        "hidden states": hidden,
        "logits from embeddings": forward_in_pieces(runner, "logits", random_embeddings(hidden.shape[1])),
    }


@cache
def reference_results(folder):
    return runner_results(folder, **REFERENCE)


@torch.no_grad()
def transformers_results(folder):
    model = load_with_transformers(folder)
    results = {"logits": [], "hidden states": [], "logits from embeddings": []}
    for prompt in PROMPTS:
        ids = torch.tensor([prompt])
        mixed = model.get_input_embeddings()(ids)
        mixed[0, 1::2] = random_embeddings(mixed.shape[2])[ids[0, 1::2]]
        results["logits"].append(model(ids).logits[0])
        results["hidden states"].append(model.base_model(ids).last_hidden_state[0])
        inputs = {"inputs_embeds": mixed}
        if getattr(model.config, "hidden_size_per_layer_input", 0):
            inputs["per_layer_inputs"] = model.base_model.get_per_layer_inputs(ids)
        results["logits from embeddings"].append(model(**inputs).logits[0])
    return {name: torch.cat(parts) for name, parts in results.items()}


def assert_close(actual, expected, tolerance):
    for name, rows in expected.items():
        assert actual[name].shape == rows.shape, name
        assert float(((actual[name] - rows).norm(dim=1) / rows.norm(dim=1)).max()) < tolerance, name
