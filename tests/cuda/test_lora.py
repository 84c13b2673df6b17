"""The adapters' kernels, against the reference."""

import pytest
import torch

from headrace.models import self_check
from headrace.models.loading import load_model
from headrace.models.lora.packing import pack_adapter
from headrace.models.lora.peft import Update
from headrace.models.lora.sites import Part, Segment, Sites
from headrace.ops.cuda import lora, routing
from headrace.ops.parts import Router
from headrace.ops.reference import lora as reference
from tests.engine.driving import engine_config
from tests.models.parity import TOLERANCE
from tests.models.shapes import FAMILIES, SHAPES
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

RANKS = (3, 20, 16)  # of the three adapters
OF_ROWS = [2, 0, 1, 3, *[2] * 18, 0, 1, 3]  # more of one adapter than a tile has


def make_table(sites, dtype, device):
    generator = torch.Generator().manual_seed(0)
    table = torch.zeros(len(RANKS), sites.most_bytes(dtype) // 4, dtype=torch.int32)
    for words, rank in zip(table, RANKS, strict=True):

        def draw(part, rank=rank):
            (outputs, inputs), count = part.shape, part.num_experts or 1
            a, b = (
                torch.randn(count, *each, generator=generator) for each in ((rank, inputs), (outputs, rank))
            )
            return None if (part.module, rank) == ("second", 3) else Update(a / inputs**0.5, b / rank**0.5)

        row = pack_adapter(draw, sites, dtype)
        words[: len(row)] = torch.from_numpy(row)
    return table.to(device)


def both(sites, dtype, device, of_rows=OF_ROWS, repeatable=False):
    table, numbers = make_table(sites, dtype, device), torch.tensor(of_rows, dtype=torch.int32, device=device)
    return lora.RowAdapters(table, numbers, dtype, repeatable), reference.RowAdapters(table, numbers, dtype)


def assert_close(actual, expected, dtype):
    tolerance = TOLERANCE[str(dtype).removeprefix("torch.")] * float(expected.abs().max())
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def two_segments(inputs=600):
    sites = Sites(max(RANKS))
    sites.add(Segment(Part.whole("unused", 8, 8)))
    first, second = Part.whole("first", 131, inputs), Part.whole("second", 70, inputs - 9)
    return sites, sites.add(Segment(first), Segment(second, input_start=9, output_start=140))


def test_each_row_gets_its_own_adapter(noise, dtype, device):
    sites, site = two_segments()
    x, out = noise(len(OF_ROWS), 600), noise(len(OF_ROWS), 220)
    x[1] = torch.nan  # as padding may be
    actual, expected = (each.add(out.clone(), x, site) for each in both(sites, dtype, device))
    assert_close(actual, expected, dtype)
    assert actual[1].equal(out[1]) and actual[:, 131:140].equal(out[:, 131:140])
    assert (expected - out)[0].abs().max() > 1


def test_a_row_has_the_same_bits_in_any_batch(noise, dtype, device, even_dot):
    sites, site = two_segments()
    x, out = noise(len(OF_ROWS), 600), noise(len(OF_ROWS), 220)
    together = both(sites, dtype, device, repeatable=True)[0].add(out.clone(), x, site)
    alone = both(sites, dtype, device, OF_ROWS[-1:], repeatable=True)[0].add(out[-1:].clone(), x[-1:], site)
    assert alone.equal(together[-1:])


def test_an_embedding(noise, dtype, device):
    sites = Sites(max(RANKS))
    site = sites.add(Segment(Part.whole("table", 72, 300)))
    ids, out = torch.arange(275, 300, dtype=torch.int32, device=device), noise(len(OF_ROWS), 72)
    assert_close(*(each.add(out.clone(), ids, site) for each in both(sites, dtype, device)), dtype)


@pytest.mark.parametrize("has_pairs", [False, True])
def test_each_pair_gets_its_experts_factors(noise, dtype, device, has_pairs):
    sites, num_rows = Sites(max(RANKS)), len(OF_ROWS)
    site = sites.add(Segment(Part.whole("experts", 40, 72)._replace(num_experts=3)))
    rows, num_live = noise(num_rows, 72), torch.tensor([num_rows], dtype=torch.int32, device=device)
    choices = routing.route(rows, Router(noise(3 * 72).float(), 3, 2), num_live, repeatable=False)
    x, out = noise(2 * num_rows, 72) if has_pairs else rows, noise(2 * num_rows, 40)
    fast, plain = both(sites, dtype, device)
    expected = out.clone()
    for expert in range(3):
        pairs = (choices.experts.flatten() == expert).nonzero()[:, 0]
        expected[pairs] = plain.take(pairs // 2).add(
            out[pairs], x[pairs if has_pairs else pairs // 2], site, expert
        )
    assert_close(fast.add(out, x, site, choices), expected, dtype)


def load(folder, cuda, name):
    config = engine_config(**cuda, max_model_len=18, enable_lora=True, max_lora_rank=4)
    return load_model(save_tiny_model(folder, **SHAPES[name]), config).network


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "deepseek-v3" else pytest.mark.slow)
        for name in (*FAMILIES, "gemma2")
    ],
)
def test_a_family_with_an_adapter_passes_a_stricter_check_at_start(tmp_path, cuda, monkeypatch, name):
    monkeypatch.setitem(self_check._TOLERANCES, "float32", TOLERANCE["float32"])
    assert load(tmp_path, cuda, name).backend.is_triton


def test_the_check_at_start_notices_an_adapter_that_adds_nothing(tmp_path, cuda, monkeypatch):
    monkeypatch.setattr(lora.RowAdapters, "add", lambda self, out, *_: out)
    assert not load(tmp_path, cuda, "grouped").backend.is_triton
