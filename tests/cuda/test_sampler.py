"""The sampler's kernels against the sampler in plain torch."""

import random

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from headrace.ops import sampling
from headrace.ops.batch import INVALID_LOGITS, NO_TOKEN, RUN, Batch, Masks
from headrace.ops.cuda import lanes, noise, sampler_input
from headrace.ops.cuda.device import CudaDevice
from headrace.ops.table import MAX_DRAFTS, STATE, SlotTable
from headrace.ops.torch_device import TorchDevice

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TENSORS = ("states", "tokens", "drafts", "counts", "biases")
DECODE = (-1, 1, 1)  # a run's offset, count and number of outputs
PLAIN = {"length": 9, "temperature": 1, "top_p": 1, "repetition_penalty": 1}
CHOICES = {
    "temperature": [0, 1e-5, 0.7, 1, 3],
    "top_k": [0, 0, 0, 1, 20, 150],
    "top_p": [1, 1, 0.95, 0.5, 0.01],
    "min_p": [0, 0, 0.1, 1],
    "repetition_penalty": [1, 1, 1.5, 0.6],
    "presence_penalty": [0, 0, 1.1, -2],
    "frequency_penalty": [0, 0, 0.3],
    "has_bias": [0, 1],
    "wants_logprobs": [0, 1],
}


@pytest.fixture
def size(device, monkeypatch):
    """A vocabulary of a few tiles, whose last is not full."""
    if device == "cuda":
        return 50_257
    monkeypatch.setattr(lanes, "MOST_LANES", 128)
    return 301


def make_table(states, vocab_size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    table = SlotTable(TorchDevice("cpu"), len(states), 40, vocab_size)
    rows = table.states.numpy().view(STATE)[:, 0]
    for slot, state in enumerate(states):
        for name, value in (PLAIN | {"seed": sampling.mix(1000 * seed + slot)} | state).items():
            rows[name][slot] = value
    table.tokens.random_(min(vocab_size, 200), generator=generator)
    table.drafts.random_(vocab_size, generator=generator)
    table.counts.random_(-6, 7, generator=generator).clamp_(min=0)
    table.biases.view(torch.float32).normal_(generator=generator)
    return table


def copy_table(table, device):
    copy = SlotTable(device, len(table.states), 40, table.counts.shape[1])
    for name in TENSORS:
        getattr(copy, name).copy_(getattr(table, name))
    return copy


def make_batch(runs):
    """`runs` is by slot."""
    return Batch(np.array([(slot, *run, 0) for slot, run in runs.items()], RUN), 40)


def random_logits(num_rows, size, seed=0):
    return 3 * torch.randn(num_rows, size, generator=torch.Generator().manual_seed(seed))


def sample_and_compare(device, logits, table, runs=None, masks=None, num_top=None, drafting=False):
    """Returns the tokens. The table stays as it was."""
    batch = make_batch(runs or dict.fromkeys(range(len(logits)), DECODE))
    ours, theirs = copy_table(table, CudaDevice(device)), copy_table(table, TorchDevice("cpu"))
    given = torch.empty_strided(logits.shape, logits.stride(), dtype=logits.dtype, device=device)
    actual = ours.device.sample(given.copy_(logits), ours, batch, masks, num_top, drafting).cpu()
    expected = theirs.device.sample(logits, theirs, batch, masks, num_top, drafting)
    assert actual.shape == expected.shape
    assert actual[:, 0].tolist() == expected[:, 0].tolist()
    np.testing.assert_array_equal(given.cpu().float(), logits.float())
    for name in TENSORS:
        assert torch.equal(getattr(ours, name).cpu(), getattr(theirs, name)), name
    if num_top is not None:
        for row in zip(actual, expected, logits.float(), strict=True):
            assert_same_logprobs(*row, num_top)
    return actual[:, 0].tolist()


def assert_same_logprobs(actual, expected, logits, num_top):
    if not expected[1:].any():
        assert not actual[1:].any()
        return
    columns = [1, *range(2 + num_top, 2 + 2 * num_top)]
    ours, theirs = actual[columns].view(torch.float32), expected[columns].view(torch.float32)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=2e-5)
    # torch's topk breaks ties in any order. Ours takes the lower id, as the CPU's kernel does.
    ranked = logits.masked_fill(logits.isnan(), torch.inf).argsort(descending=True, stable=True)
    assert actual[2 : 2 + num_top].tolist() == ranked[:num_top].tolist()


def test_the_kernels_read_the_fields_in_the_order_of_the_arrays():
    assert sampler_input.State._fields == STATE.names[: STATE.names.index("rotary_shift")]
    assert sampler_input.Row._fields == sampler_input.ROW.names


@pytest.mark.parametrize(
    ("seed", "format", "num_top", "drafting"),
    [(0, torch.float32, 3, False), (1, torch.bfloat16, 0, False), (2, torch.float16, None, True)],
)
def test_random_batches(device, size, seed, format, num_top, drafting):
    """The logits are narrower than the table, and than their own stride."""
    rng = random.Random(seed)
    states = [{name: rng.choice(values) for name, values in CHOICES.items()} for _ in range(13)]
    kinds = [DECODE, DECODE, (-1, 3, 3), (-6, 6, 1), (-9, 4, 0), (-5, 2, 2), (-2, 2, 2)]
    if drafting:
        kinds = [DECODE, (-2, 2, 1), (0, 1, 1), (MAX_DRAFTS - 2, 1, 1), (-9, 4, 0)]
    runs = {slot: kinds[i % len(kinds)] for i, slot in enumerate(rng.sample(range(13), 12))}
    num_rows = make_batch(runs).num_outputs
    of_row = np.array(rng.choices([-1, -1, 0, 1], k=num_rows), np.int32)
    masks = Masks(of_row, np.random.default_rng(seed).integers(256, size=(2, size // 8 + 3), dtype=np.uint8))
    logits = random_logits(num_rows, size + 5, seed).to(format)[:, 2 : size + 2]
    sample_and_compare(device, logits, make_table(states, size + 19, seed), runs, masks, num_top, drafting)


def test_a_real_vocabulary_with_the_filters_that_models_ask_for(device):
    states = [{"temperature": 0, "wants_logprobs": 1}, {"top_p": 0.6}, {"top_k": 20, "top_p": 0.95}]
    logits = random_logits(3, 32_064).bfloat16()
    sample_and_compare(device, logits, make_table(states, 32_064), num_top=20)


@pytest.mark.parametrize("num_right", [0, 2, MAX_DRAFTS])
def test_drafts_are_kept_up_to_the_first_wrong_one_and_count_for_penalties(device, size, num_right):
    num_drafts = min(num_right + 2, MAX_DRAFTS)
    table = make_table([{"temperature": 0, "frequency_penalty": 1.0, "repetition_penalty": 1.01}], size)
    table.counts.zero_()
    logits = torch.full((num_drafts + 1, size), -99.0)
    logits[:, 7], logits[:, 200] = 1.5, 0
    right = [7, 7] + [200, 7] * 7
    table.drafts[0] = torch.tensor(right[:MAX_DRAFTS])
    table.drafts[0, num_right : num_right + 1] = 5
    tokens = sample_and_compare(device, logits, table, {0: (-1, num_drafts + 1, num_drafts + 1)})
    assert tokens == right[: num_right + 1] + [NO_TOKEN] * (num_drafts - num_right)


@pytest.mark.parametrize("state", [{"temperature": 0}, {"top_k": 5, "top_p": 0.5}], ids=["greedy", "filters"])
def test_logits_without_a_finite_peak_are_invalid_unless_a_mask_hides_the_cause(device, size, state):
    logits = random_logits(7, size)
    logits[0, -1], logits[1, 3], logits[2] = torch.nan, torch.inf, -torch.inf
    logits[4, 0], logits[5, 9] = torch.nan, torch.nan
    logits[6, :-2] = -torch.inf
    bits = np.zeros((2, size // 8 + 1), np.uint8)
    bits[1] = 0xFE
    masks = Masks(np.array([-1, -1, -1, 0, 1, -1, -1], np.int32), bits)
    runs = dict.fromkeys(range(7), DECODE) | {5: (-4, 1, 1)}
    table = make_table([state | {"wants_logprobs": 1, "presence_penalty": 1}] * 7, size)
    tokens = sample_and_compare(device, logits, table, runs, masks, num_top=4)
    assert tokens[:4] == [INVALID_LOGITS] * 4 and min(tokens[4:]) >= 0


def test_extreme_settings_and_logits(device, size):
    states = [
        {"temperature": 1e18, "top_k": 2},
        {"temperature": 1e-5, "top_k": size - 1, "top_p": 0.9},
        {"repetition_penalty": 1e18, "temperature": 1e-5},
        {"repetition_penalty": 1e-18, "top_p": 0.5},
        {"top_p": 1e-30, "temperature": 50},
        {"seed": 2**64 - 1, "top_k": size},
        {"wants_logprobs": 1},
    ]
    logits = random_logits(len(states), size)
    logits[-1, :2] = torch.tensor([-3e38, 3e38])
    sample_and_compare(device, logits, make_table(states, size), num_top=2)


@pytest.mark.parametrize("state", [{"top_k": 2}, {"top_p": 0.3}, {"min_p": 1}], ids=str)
def test_a_tie_at_the_edge_is_kept(device, size, state):
    logits, tied = torch.zeros(5, size), range(3, size, size // 20)
    logits[:, tied] = 9
    tokens = sample_and_compare(device, logits, make_table([state] * 5, size))
    assert set(tokens) <= set(tied) and len(set(tokens)) > 2


def test_greedy_and_top_logprobs_take_the_lowest_id_of_a_tie(device, size):
    logits = torch.zeros(1, size)
    logits[0, [100, 2 + lanes.MOST_LANES, 100 + lanes.MOST_LANES, 100 + 2 * lanes.MOST_LANES - 90]] = 1
    table = make_table([{"temperature": 0, "wants_logprobs": 1}], size)
    assert sample_and_compare(device, logits, table, num_top=7) == [100]


def test_a_vocabulary_smaller_than_a_warp(device):
    table = make_table([{"wants_logprobs": 1, "top_k": 2}], 3)
    sample_and_compare(device, torch.tensor([[0, -torch.inf, 1]]), table, num_top=3)


@pytest.mark.parametrize("shape", ["random", "ties", "crowded"])
def test_top_k_has_its_edge_at_the_kth_token(device, size, shape):
    """The luckiest token wins as the k-th heaviest, and cannot as the next."""
    state = {"temperature": 10 * size}
    key = sampling.mix(sampling.mix(0) + PLAIN["length"])
    luckiest = int(sampling._noise(key, size, torch.device("cpu")).argmin())
    ranked = torch.randperm(size, generator=torch.Generator().manual_seed(0)).tolist()
    if shape == "crowded":  # the heaviest share lanes
        ranked.sort(key=lambda id: id % lanes.MOST_LANES)
    ranked.remove(luckiest)
    for k in (3, 20, size - 20):
        logits, ranks = torch.empty(2, size), torch.arange(size)
        ranks = ranks // 4 + (ranks >= k - 1) + (ranks >= k) if shape == "ties" else ranks
        logits[:, [*ranked[: k - 1], luckiest, *ranked[k - 1 :]]] = -ranks.float()
        table = make_table([state | {"top_k": each, "seed": sampling.mix(0)} for each in (k, k - 1)], size)
        inside, outside = sample_and_compare(device, logits, table)
        assert inside == luckiest != outside


def test_a_row_is_the_same_to_the_bit_in_any_batch(device, size):
    table = make_table([{"top_p": 0.8, "wants_logprobs": 1}] * 3, size)
    logits = random_logits(3, size).to(device)

    def sample(rows, num_top):
        copy = copy_table(table, CudaDevice(device))
        return copy.device.sample(logits[rows], copy, make_batch(dict.fromkeys(rows, DECODE)), None, num_top)

    assert torch.equal(sample([1], 1)[0], sample([2, 1, 0], 3)[1, [0, 1, 2, 5]])


@triton.jit
def _exponentials(bits, values, SIZE: tl.constexpr):
    tl.store(values + tl.arange(0, SIZE), noise.exponentials(tl.load(bits + tl.arange(0, SIZE))))


def test_the_noise_is_accurate_at_both_ends_of_the_uniform(device):
    small = np.geomspace(1, 2**30, 512).astype(np.int32) - 1
    bits = torch.from_numpy(np.concatenate([small, 2**31 - 1 - small]))
    values = torch.empty(len(bits), device=device)
    _exponentials[(1,)](bits.to(device), values, len(bits))
    expected = -torch.log1p(-(bits.double() + 0.5) * 2**-31)
    np.testing.assert_allclose(values.cpu().double(), expected, rtol=1e-6, atol=0)
