"""Each operation but attention against the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from headrace.ops import probe
from headrace.ops.cuda import graphs, hardware, matmul
from headrace.ops.cuda.backend import CudaBackend
from headrace.ops.cuda.layout import lay_out
from headrace.ops.cuda.runs import allocate_runs, write_runs
from headrace.ops.paged import Cache, PagedAttention
from headrace.ops.parts import Activation, Heads
from headrace.ops.probe import Chunk
from headrace.ops.reference.ops import RowCache
from headrace.ops.reference.weights import Matrix, Norm, Rotary
from headrace.ops.table import ROTARY_SHIFT
from tests.cuda.comparing import assert_close, compare

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on lanes that are masked off


@pytest.fixture
def batch(table):
    """21 rows, of which six are in a shared block. Each group has other blocks."""
    batch = probe.load(table, [Chunk(range(20), 10, [3, 1], 2, first_unwritten=16), Chunk([20], 0, [2])])
    for group, blocks in enumerate(table.blocks):
        blocks.add_(group).remainder_(4)
    return batch


@pytest.mark.parametrize("size", [72, 2304])
def test_a_sum_waits_for_the_next_norm(noise, table, batch, size):
    first, second = Norm(noise(size), 0.01), Norm(noise(size), 0.5)

    def program(ops, x, branch, other):
        x = ops.scale(ops.scale(ops.add(x, branch, first), 0.5), 3)
        normed = ops.normalize(x, second)
        return normed, ops.add(ops.add(x, ops.columns(other, 5, size)), branch), ops.scale(branch, 2)

    compare(program, table, batch, noise(21, size), noise(21, size), noise(21, size + 9))


def test_rows_that_a_sum_waits_for_may_be_overwritten(noise, table, batch):
    batch = replace(batch, embedded_rows=np.array([4], np.int32), embeddings=noise(1, 8).float())
    compare(lambda ops, x, y: (ops.add(x, y), ops.insert_embeddings(y)), table, batch, *noise(2, 21, 8))


@pytest.mark.parametrize("activation", Activation)
def test_gates(noise, table, batch, activation):
    size = 2100 if activation == Activation.GELU else 101
    matrix = Matrix(noise(2 * size, 16), noise(2 * size))

    def program(ops, x, values, gates):
        wide = ops.gate(ops.scale(values, 1), ops.columns(gates, 3, size), activation)
        narrow = ops.gate(values, ops.columns(gates, 2, 1), activation)
        return wide, narrow, ops.gated_linear(x, None, matrix, activation)

    gates = 5 * noise(21, size + 3)
    gates[:, 2] = torch.linspace(-1, 9, 21)  # far below zero, half precision has no digits left
    compare(program, table, batch, noise(21, 16), 5 * noise(21, size), gates)


@pytest.mark.parametrize("repeatable", [False, True])
def test_products_of_columns_under_two_norms_and_a_cap(noise, table, batch, repeatable):
    norms, matrix = [Norm(noise(24), 0.01) for _ in range(2)], Matrix(noise(70, 24), noise(70))

    def program(ops, x):
        x = ops.columns(x, 7, 24)
        products = (ops.linear(x, norm, matrix) for norm in (None, *norms, norms[1]))
        return *products, ops.project_output(x, norms[0], matrix, cap=5)

    compare(program, table, batch, noise(21, 40), repeatable=repeatable)


@pytest.mark.parametrize(("outputs", "inputs", "num_passed"), [(80, 24, 20), (24, 144, 0)])
def test_each_head_has_its_own_matrix(noise, table, batch, outputs, inputs, num_passed):
    matrices, size = noise(3, outputs, inputs) / inputs**0.5, 3 * (num_passed + inputs)

    def program(ops, x):
        return ops.linear_per_head(ops.columns(x, 2, size), matrices, num_passed)

    compare(program, table, batch, noise(21, size + 5))


@pytest.mark.usefixtures("even_dot")
def test_a_matrix_products_rows_do_not_depend_on_the_batch_or_the_tile(noise, dtype, monkeypatch):
    monkeypatch.setattr(matmul, "GROUP_ROWS", 256)
    x, weight, bias = noise(270, 200), noise(70, 200), noise(70)
    tiles = matmul.agreeing_tiles(x.device, dtype)
    assert tiles == matmul.all_tiles(dtype)
    out = matmul.linear(x, weight, bias, tiles[:1])
    assert_close(out, functional.linear(x.float(), weight.float(), bias.float()))
    for tile in tiles:
        assert torch.equal(matmul.linear(x[250:].clone(), weight, bias, (tile,)), out[250:])


def test_a_tile_that_gives_other_bits_is_not_used(monkeypatch):
    monkeypatch.setattr(matmul, "linear", lambda x, _, __, tiles, out: out.fill_(tiles[0].rows == 256))
    tiles = matmul.agreeing_tiles.__wrapped__(torch.device("cpu"), torch.float16)
    assert set(tiles) == {tile for tile in matmul.all_tiles(torch.float16) if tile.rows != 256}


def test_one_row_gets_the_narrowest_tile_and_a_prefill_the_widest():
    for outputs in (4096, 6144, 28672, 128256):
        for num_rows, tile_rows in ((1, 16), (8192, 256)):
            tile = matmul.choose_tile(matmul.all_tiles(torch.bfloat16), num_rows, outputs, hardware.H100)
            assert tile.rows == tile_rows


@pytest.mark.parametrize(("max_rows", "num_slots"), [(8192, 256), (1000, 5), (128, 256), (1, 1)])
def test_every_batch_has_a_shape_with_little_padding(max_rows, num_slots):
    shapes = graphs.list_shapes(max_rows, num_slots)
    assert len(shapes) <= 80
    for num_rows in range(1, max_rows + 1):
        few = graphs.choose_shape(shapes, num_rows, min(num_rows, num_slots))
        assert num_rows <= few.num_rows <= min(max_rows, max(num_rows + 32, 1.25 * num_rows))
        assert min(num_rows, num_slots) <= few.num_outputs < 2 * num_slots
        assert graphs.choose_shape(shapes, num_rows, num_rows) == (few.num_rows, few.num_rows)


def test_rows_are_built_from_lengths_and_drafts_that_only_the_device_knows(table):
    chunks = [Chunk(range(1, 21), 10, [3, 1], 2, first_unwritten=16), Chunk([4, 5], 14, [2, 6], 0)]
    batch = probe.load(table, [*chunks, Chunk([9], 0, [7])])
    batch = replace(batch, runs=batch.runs[[2, 1, 0]])
    batch.runs["count"][0] = batch.runs["num_outputs"][0] = 3
    table.states[2, 0], table.tokens[2, 1], table.drafts[2, 0], table.drafts[2, 1] = 2, 77, 88, 99
    write_runs(runs := allocate_runs(table), table, batch)
    layout, expected = lay_out(runs, table, 32), PagedAttention(batch, table)
    assert layout.token_ids.tolist() == [77, 88, 99, 4, 5, *range(1, 21)] + [0] * 7
    assert layout.positions.tolist() == expected.positions.tolist() + [0] * 7
    assert layout.places[0].tolist() == [113, 114, 115, 46, 47, *[-1] * 6, *range(16, 30)] + [-1] * 7
    listed = [[2, 1, 0], [0, 3, 5], [3, 2, 20], [1, 14, 10], [2, 16, 30], [0, 0, 16]]
    assert [field[:3].tolist() for field in layout.runs] == listed
    outputs = lay_out(runs, table, 8, only_outputs=True)
    assert outputs.batch_rows.tolist() == batch.output_rows().tolist() + [0] * 3
    assert outputs.runs.counts[:4].tolist() == [3, 0, 2, 0] and outputs.runs.starts[2] == 28
    assert (layout.num_live, outputs.num_live) == (25, 5)


def test_embeddings_are_scaled_and_an_id_beyond_them_gets_the_last(noise, table, batch):
    embeddings = Matrix(noise(12, 40), None)
    compare(lambda ops, _: ops.embed(embeddings, 2.5), table, batch, noise(21, 1))


def test_each_part_of_the_given_embeddings_goes_to_its_rows(noise, table, batch):
    batch = replace(batch, embedded_rows=np.array([0, 7, 20], np.int32), embeddings=noise(3, 80).float())

    def program(ops, *rows):
        return tuple(ops.insert_embeddings(x, part) for part, x in enumerate(rows))

    compare(program, table, batch, *noise(3, 21, 40))


def test_a_batchs_images_are_gone_from_the_next(table, batch, device):
    backend = CudaBackend(device, "float32", False, 32)
    noise = torch.randn(3, 32, 16, generator=torch.Generator().manual_seed(0))
    embeddings, norm = backend.load_matrix(noise[0]), backend.load_norm(torch.ones(16), 0.01)
    heads = Heads(1, 1, 16, 1.0, backend.load_rotary(noise[1]))

    def program(ops):
        x = ops.rotate_and_store(ops.insert_embeddings(ops.embed(embeddings)), heads, None)
        return ops.project_output(*ops.keep_outputs(x), norm, None)

    forward, rows = backend.compile(program, table, is_hot=True), np.array([19], np.int32)
    plain = forward(batch).clone()
    for images in (
        {"embedded_rows": rows, "embeddings": noise[2, :1]},
        {"mrope_rows": rows, "mrope_positions": np.array([[1, 2, 3]], np.int32)},
    ):
        assert (forward(replace(batch, **images)) != plain).any(1).tolist() == [False, True, False]
        assert torch.equal(forward(batch), plain)


def test_a_saved_row_is_read_at_the_next_position(noise, table, batch):
    def program(ops, x, cache):
        ops.save(ops.columns(x, 3, 40), cache)
        return ops.previous(cache)

    compare(program, table, batch, noise(21, 50), caches=[RowCache(noise(64, 40), 2)])


@pytest.mark.parametrize(("size", "turned", "normed"), [(64, 64, ""), (24, 18, "qk"), (512, 128, "qkv")])
def test_rotary_and_the_write_to_the_cache(noise, table, batch, size, turned, normed):
    rotary = Rotary(noise(40, turned).float(), (torch.arange(turned // 2) % 3).to(table.states))
    norms = {name: Norm(noise(size), 0.1 * number) for number, name in enumerate(normed, 1)}
    heads = Heads(6, 2, size, 1.0, rotary, 37, 0.0, *map(norms.get, "qkv"))
    table.states[0, ROTARY_SHIFT], table.states[1, ROTARY_SHIFT] = -4, 30
    places = np.array([[3, 9, 27], [0, 39, 1]], np.int32)
    batch = replace(batch, mrope_rows=np.array([8, 18], np.int32), mrope_positions=places)

    def program(ops, x, other, cache):
        queries = ops.rotate_and_store(x, heads, cache)
        return (
            queries,
            ops.columns(x, 10 * size, 5),
            ops.rotate_and_store(*ops.keep_outputs(other), heads, None),
        )

    cache = Cache(noise(64, 2, size), noise(64, 2, size), 1)
    compare(program, table, batch, noise(21, 10 * size + 5), noise(21, 6 * size), caches=[cache])


@pytest.mark.parametrize(("turned", "latent_size"), [(64, 512), (6, 20)])
def test_a_latent_key_is_stored_once(noise, table, batch, turned, latent_size):
    rotary, size = Rotary(noise(40, turned).float(), table.device.zeros(turned // 2)), turned + latent_size
    heads = Heads(3, 1, size, 1.0, rotary, key_norm=Norm(noise(latent_size), 0.1), latent_size=latent_size)

    def program(ops, x, cache):
        ops.store_latent(ops.columns(x, 3 * size, size), heads, cache)
        return ops.rotate_and_store(x, heads, None)

    keys = noise(64, 1, size)
    compare(program, table, batch, noise(21, 4 * size), caches=[Cache(keys, keys[..., turned:])])
