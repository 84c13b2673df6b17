"""Attention against the reference."""

import random

import pytest
import torch

from headrace.ops import probe
from headrace.ops.cuda.paged import TritonAttention
from headrace.ops.paged import Cache, PagedAttention
from headrace.ops.parts import Heads
from headrace.ops.probe import Chunk
from headrace.ops.reference.ops import ReferenceOps
from tests.cuda.comparing import assert_close, in_fp8, run_kernels

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BLOCKS = random.Random(0).sample(range(110), 110)
KINDS = {
    "grouped": {"num_heads": 4, "num_kv_heads": 1, "size": 128},
    "odd": {"num_heads": 7, "num_kv_heads": 1, "size": 24, "window": 300, "sinks": True},
    "capped": {"num_heads": 2, "num_kv_heads": 2, "size": 256, "window": 37, "cap": 2.0, "sinks": True},
    "latent": {"num_heads": 3, "num_kv_heads": 1, "size": 26, "latent_size": 20, "hides_first": True},
}
KINDS |= {f"{name}-fp8": kind | {"fp8": True} for name, kind in KINDS.items()}


def make_layer(noise, sinks=False, fp8=False, **options):
    sinks = 3 + noise(options["num_heads"]).float() if sinks else None
    heads = Heads(scale=options["size"] ** -0.5, rotary=None, sinks=sinks, **options)
    keys = noise(16 * len(BLOCKS), heads.num_kv_heads, heads.size)
    values = keys[..., -heads.latent_size :] if heads.latent_size else noise(*keys.shape)
    cache = Cache(keys, values, group=1)
    return heads, in_fp8(cache, heads.latent_size) if fp8 else cache


def load(table, runs):
    """A run is its start, its count, where its blocks begin in `BLOCKS`, and perhaps its outputs."""
    chunks = [Chunk([0] * count, start, BLOCKS[first:], *rest) for start, count, first, *rest in runs]
    batch = probe.load(table, chunks)
    table.blocks[0].zero_()
    return batch


def attend(table, runs, queries, heads, cache, repeatable=False):
    def program(ops, x):
        return ops.attend(x, heads, cache)

    return run_kernels(program, table, load(table, runs), queries.flatten(1), repeatable=repeatable)[0]


def reference(table, runs, queries, heads, cache):
    return ReferenceOps(load(table, runs), table, None, torch.float32).attend(queries.float(), heads, cache)


def spoil_unseen(cache, runs, window):
    is_seen = torch.zeros(len(cache.keys), dtype=torch.bool)
    for start, count, first in runs:
        seen = torch.arange(max(start + 1 - window, 0) if window else 0, start + count)
        is_seen[16 * torch.tensor(BLOCKS[first:])[seen // 16] + seen % 16] = True
    if cache.scales is None:
        cache.keys[~is_seen] = cache.values[~is_seen] = torch.nan
    else:
        cache.keys[~is_seen] = cache.values[~is_seen] = 127  # E4M3's NaN
        cache.scales.masked_fill_(~is_seen.view(-1, 1, 1, 16).to(cache.scales.device), torch.nan)


@pytest.mark.parametrize(
    "kind", [pytest.param(name, marks=pytest.mark.slow if "fp8" in name else ()) for name in KINDS]
)
@pytest.mark.usefixtures("even_dot")
def test_attention_and_that_repeatable_decoding_gives_the_bits_of_prefill(noise, table, kind):
    heads, cache = make_layer(noise, **KINDS[kind])
    runs = [(755, 22, 0), (0, 3, 50), (250, 9, 2)]  # a prefill and drafts, each over the edge of a split
    spoil_unseen(cache, runs, heads.window)
    queries = noise(34, heads.num_heads, heads.size)
    expected = reference(table, runs, queries, heads, cache)
    assert_close(attend(table, runs, queries, heads, cache), expected)
    assert_close(out := attend(table, runs, queries, heads, cache, repeatable=True), expected)
    rows, runs = [12, 13, 14, 30, 31], [(767, 1, 0), (768, 2, 0), (255, 1, 2), (256, 1, 2)]
    assert torch.equal(attend(table, runs, queries[rows], heads, cache, repeatable=True), out[rows])


@pytest.mark.parametrize("repeatable", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16])
def test_a_window_skips_the_splits_before_it(noise, table, repeatable):
    """The drafts' windows begin on both sides of position 768, and end on both sides of 1536."""
    heads, cache = make_layer(noise, num_heads=8, num_kv_heads=1, size=16, window=770)
    runs, queries = [(1534, 6, 0)], noise(6, 8, 16)
    spoil_unseen(cache, runs, heads.window)
    actual = attend(table, runs, queries, heads, cache, repeatable)
    assert_close(actual, reference(table, runs, queries, heads, cache))


@pytest.mark.parametrize(
    "shape",
    [
        {"num_heads": 128, "num_kv_heads": 1, "size": 576, "latent_size": 512},
        {"num_heads": 8, "num_kv_heads": 2, "size": 512},
        {"num_heads": 40, "num_kv_heads": 2, "size": 16},
        {"num_heads": 3, "num_kv_heads": 1, "size": 330, "latent_size": 320},
        {"num_heads": 2, "num_kv_heads": 2, "size": 300},
        {"num_heads": 3, "num_kv_heads": 1, "size": 330, "latent_size": 320, "fp8": True},
        {"num_heads": 2, "num_kv_heads": 2, "size": 300, "fp8": True},
    ],
    ids=["deepseek", "gemma", "group-over-two-tiles", "odd-latent-halves", "odd-halves", "fp8-latent", "fp8"],
)
@pytest.mark.parametrize("dtype", [torch.float16])
def test_large_heads_and_large_groups(noise, table, shape):
    heads, cache = make_layer(noise, **shape)
    runs, queries = [(0, 17, 0), (260, 1, 5)], noise(18, heads.num_heads, heads.size)
    assert_close(attend(table, runs, queries, heads, cache), reference(table, runs, queries, heads, cache))


@pytest.mark.usefixtures("even_dot")
@pytest.mark.parametrize("dtype", [torch.float16])
def test_only_the_output_rows_attend_once_the_others_are_dropped(noise, table):
    heads, cache = make_layer(noise, **KINDS["odd"])
    runs, queries = [(240, 30, 0, 2), (5, 4, 20, 0), (0, 25, 30, 19)], noise(59, 7, 24)
    batch = load(table, runs)

    def program(ops, x):
        return ops.attend(x, heads, cache), ops.attend(*ops.keep_outputs(x), heads, cache)

    every, kept = run_kernels(program, table, batch, queries.flatten(1), repeatable=True)
    assert_close(every, reference(table, runs, queries, heads, cache))
    assert torch.equal(kept, every[batch.output_rows()])


@pytest.mark.parametrize("dtype", [torch.float32])
def test_more_short_runs_than_partial_sums_and_more_tiles_than_programs(noise, table, monkeypatch):
    monkeypatch.setattr("headrace.ops.cuda.attention._MOST_PROGRAMS", 2)
    heads, cache = make_layer(noise, num_heads=1, num_kv_heads=1, size=16)
    runs, queries = [(30, count, 0) for count in (16, 1, 16, 2, 8, 1)], noise(44, 1, 16)
    assert_close(attend(table, runs, queries, heads, cache), reference(table, runs, queries, heads, cache))


def test_the_fallbacks_attention_takes_sinks_and_values_of_another_size(noise, table):
    batch, results = load(table, [(0, 19, 0), (0, 2, 5)]), []
    queries, keys, values, sinks = noise(21, 4, 24), noise(2, 21, 24), noise(21, 2, 16), noise(4)
    for kind in (TritonAttention, PagedAttention):
        paged, cache = kind(batch, table), Cache(*(noise(16 * len(BLOCKS), 2, size) for size in (24, 16)), 1)
        paged.store(cache, keys.transpose(0, 1), values)
        results.append(paged.attend(queries, cache, 0.2, 7, 0.0, sinks))
    assert_close(*results)
