"""Routing and the grouped products against the reference."""

import pytest
import torch

from headrace.ops.cuda import experts, hardware, matmul, routing
from headrace.ops.parts import Activation, Router
from headrace.ops.reference import experts as reference
from headrace.ops.reference.weights import Experts
from tests.cuda.comparing import assert_close, interpreted_in

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on lanes that are masked off

ROUTERS = {
    "softmax": {"num_experts": 8, "top_k": 2},
    "many": {"num_experts": 512, "top_k": 10, "renormalize": False},
    "odd, with a bias and scales": {"num_experts": 11, "top_k": 3, "bias": ..., "scales": ...},
    "groups": {
        "num_experts": 60,
        "top_k": 7,
        "sigmoid": True,
        "choice_bias": ...,
        "num_groups": 6,
        "top_groups": 2,
    },
    "all": {"num_experts": 3, "top_k": 3, "sigmoid": True},
}


def make_router(noise, size, num_experts, **fields):
    fields = {name: noise(num_experts).float() if each is ... else each for name, each in fields.items()}
    return Router(noise(num_experts * size).float() / size**0.5, num_experts, **fields)


def make_experts(noise, count, size, inner, has_biases):
    biases = (noise(count, 2 * inner), noise(count, size)) if has_biases else (None, None)
    return Experts(4 * noise(count, 2 * inner, size) / size**0.5, noise(count, size, inner) / inner, *biases)


def route(x, router, num_live=None, repeatable=False):
    num_live = torch.tensor(len(x) if num_live is None else num_live, dtype=torch.int32, device=x.device)
    return routing.route(x, router, num_live, repeatable)


def chosen_experts(choices):
    """From the experts' lists; -1 for a pair that is in none."""
    chosen = torch.full_like(choices.weights, -1, dtype=torch.int64)
    for number, (pairs, count) in enumerate(zip(choices.pairs, choices.counts[:, 0].tolist(), strict=True)):
        chosen.view(-1)[pairs[:count].long()] = number
    assert (chosen >= 0).sum() == choices.counts[:, 0].sum()
    return chosen


@interpreted_in("float16")
@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("name", ROUTERS)
def test_routing(noise, name, is_split, monkeypatch):
    monkeypatch.setattr(routing, "_MOST_FEW_ROWS", 0)
    router = make_router(noise, 300, **ROUTERS[name])
    x = noise(5 if name == "many" else 70, 320)[:, :300]
    x[1] = 0  # all experts tie
    choices, expected = route(x, router, repeatable=is_split), reference.route(x, router)
    assert chosen_experts(choices).equal(expected.experts)
    torch.testing.assert_close(choices.weights, expected.weights, rtol=1e-4, atol=1e-7)


@interpreted_in("float32")
@pytest.mark.parametrize("name", ROUTERS)
def test_a_row_of_nans_or_infinities_gets_distinct_experts_and_harms_no_other(noise, name):
    router, x = make_router(noise, 16, **ROUTERS[name]), noise(4, 16)
    x[0], x[2, 0] = torch.nan, torch.inf
    chosen = chosen_experts(choices := route(x, router))
    assert chosen.min() >= 0 and all(len(set(row)) == router.top_k for row in chosen.tolist())
    assert chosen[1::2].equal(reference.route(x[1::2], router).experts)
    assert choices.weights[0].isnan().all()


@interpreted_in("float16")
@pytest.mark.parametrize("activation", [Activation.GELU, Activation.CLAMPED_SILU])
def test_mixing(noise, dtype, activation, monkeypatch):
    monkeypatch.setattr(hardware, "describe", lambda device: hardware.Gpu(2, 99 << 10, True))  # few programs
    x, router = noise(45, 144)[:, :136], make_router(noise, 136, 5, top_k=3)
    weights = make_experts(noise, 5, 136, 44, has_biases=activation == Activation.CLAMPED_SILU)
    choices = route(x, router)
    tile = experts.choose_tile(route(x[:1], router), dtype, matmul.all_tiles(dtype))
    exact = Experts(*(None if each is None else each.float() for each in weights))
    expected = reference.mix(x.float(), reference.route(x, router), exact, activation)
    assert_close(experts.mix(x, choices, weights, activation, tile), expected)


def test_padding_rows_choose_nothing_and_experts_that_nobody_chose_are_not_used(noise, dtype):
    x, router, weights = (
        noise(16, 32),
        make_router(noise, 32, 16, top_k=2),
        make_experts(noise, 16, 32, 16, True),
    )
    x[3:] = torch.nan
    expected = reference.route(x[:3], router)
    is_unused = torch.ones(16, dtype=torch.bool, device=x.device).index_fill(
        0, expected.experts.flatten(), False
    )
    weights.gate_up[is_unused] = weights.down[is_unused] = torch.nan
    choices = route(x, router, num_live=3)
    out = experts.mix(
        x, choices, weights, Activation.SILU, experts.choose_tile(choices, dtype, matmul.all_tiles(dtype))
    )
    assert choices.counts[:, 0].sum() == 6 and not out[3:].any()
    assert_close(out[:3], reference.mix(x[:3], expected, weights, Activation.SILU))


@interpreted_in("float16")
@pytest.mark.usefixtures("even_dot")
def test_a_rows_bits_depend_on_neither_the_batch_nor_the_tile(noise, dtype, monkeypatch):
    monkeypatch.setattr(routing, "_MOST_FEW_ROWS", 8)
    x, router = noise(140, 272), make_router(noise, 272, 3, top_k=2)
    weights, agreeing = make_experts(noise, 3, 272, 24, True), matmul.agreeing_tiles(x.device, dtype)
    results, tiles = [], set()
    for num_rows in (2, 20, 40, 140):
        choices = route(x[-num_rows:], router, repeatable=True)
        tiles.add(tile := experts.choose_tile(choices, dtype, agreeing))
        results.append(experts.mix(x[-num_rows:], choices, weights, Activation.SILU, tile))
    assert len(tiles) == (1 if dtype == torch.float32 else 4)
    assert all(each.equal(results[-1][-len(each) :]) for each in results)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too large for the interpreter")
@pytest.mark.parametrize("num_rows", [1, 16, 256, 512, 4096])
def test_qwen3s_widths_with_more_tiles_than_programs(noise, dtype, num_rows):
    router, weights = make_router(noise, 2048, 32, top_k=2), make_experts(noise, 32, 2048, 768, False)
    choices = route(x := noise(num_rows, 2048), router)
    tile = experts.choose_tile(choices, dtype, matmul.all_tiles(dtype))
    own = reference.Choices(chosen_experts(choices), choices.weights)  # rounding may decide a near tie
    assert (own.experts == reference.route(x, router).experts).float().mean() > 0.99
    exact = Experts(weights.gate_up.float(), weights.down.float(), None, None)
    expected = reference.mix(x.float(), own, exact, Activation.SILU)
    assert_close(experts.mix(x, choices, weights, Activation.SILU, tile), expected)
