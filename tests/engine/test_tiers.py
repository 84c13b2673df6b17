"""The tiers below the device. test_families.py has each family, and test_groups.py random traffic."""

import os
import struct
import threading
import zlib

import pytest

from headrace.engine.block_pool import BlockPool
from headrace.engine.tiers import disk, tiers
from headrace.engine.tiers.loads import CopyError
from headrace.engine.tiers.reader import _read_unheld
from headrace.ops.cpu import native
from headrace.protocol.blocks import BLOCK_SIZE, is_sampled, root_hash
from headrace.protocol.errors import StartupError
from tests.engine.driving import Trace, assert_same, make_engine, make_sequence, random_ids, run
from tests.engine.moving import (
    NUM_CACHED,
    PROMPT,
    LocalPeer,
    assert_same_from_every_tier,
    flush_disk,
    forget_device,
    hit_tokens,
    make_request,
    unlock_folder,
)
from tests.models.prediction_heads import save_with_head
from tests.models.shapes import SHAPES
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.skipif(not native.runnable_variants(), reason="the cpu back end was not built")


@pytest.fixture(scope="module")
def computed(tiny_model):
    return run(make_engine(tiny_model), make_request())


def on_disk(model, folder, *requests, **settings):
    """A replica's whole life. Returns its engine, and the trace of the requests."""
    engine = make_engine(model, kv_offloading_dir=str(folder), **settings)
    trace = Trace(engine)
    for request in requests:
        engine.add(request)
        trace.finish()
        flush_disk(engine)
    unlock_folder(engine)
    return engine, trace


def file_of(folder, index):
    (file,) = folder.glob(f"*/*{make_request().block_hashes()[index].hex()}.kv")
    return file


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ("gemma3", {"kv_cache_dtype": "fp8"}),
        ("deepseek-v3", {"kv_cache_dtype": "fp8"}),
        ("deepseek-v3", {"kv_cache_dtype": "fp8", "backend": "reference"}),
        ("qwen3-next", {"backend": "reference"}),
        ("gemma3", {"backend": "transformers"}),
    ],
)
def test_every_kind_of_state_comes_back_to_the_bit(tmp_path, shape, settings):
    """Plain torch gives the same bits only for the same chunks, so the prompt is read in those of a hit."""
    model = save_tiny_model(tmp_path / "model", **SHAPES[shape])
    assert_same_from_every_tier(model, tmp_path / "blocks", max_num_batched_tokens=NUM_CACHED, **settings)


def test_with_a_prediction_head_or_a_draft_model(tmp_path, tiny_model):
    assert_same_from_every_tier(
        save_with_head(tmp_path / "head", "qwen3.5", agrees=True), tmp_path / "a", mtp=True
    )
    windowed = save_tiny_model(
        tmp_path / "draft", **SHAPES["gemma3"]
    )  # it brings a group that the model lacks
    assert_same_from_every_tier(tiny_model, tmp_path / "b", draft_model=str(windowed))


def test_an_evicted_context_is_loaded_once_for_all_that_share_it(tiny_model, computed):
    engine = make_engine(tiny_model, kv_cache_tokens=8 * BLOCK_SIZE, kv_offloading_size=0.001)
    run(engine, make_request())
    run(engine, make_sequence("other", random_ids(120, seed=9)))
    twins = [make_sequence(str(number), PROMPT, 2) for number in range(2)]
    assert_same(run(engine, make_request(), *twins), computed)
    assert hit_tokens(engine) == {"host": NUM_CACHED, "device": 2 * NUM_CACHED}
    assert not engine.scheduler.num_preemptions


@pytest.mark.parametrize("root", [{"cache_salt": "other"}, {"weights": "other"}, {"adapter": "other"}])
def test_tenants_weights_and_adapters_share_no_block(tiny_model, tmp_path, root):
    def request(**root):
        (sequence := make_request()).set_root_hash(root_hash("f", **root))
        return sequence

    engine = make_engine(tiny_model, kv_offloading_size=0.001, kv_offloading_dir=str(tmp_path))
    run(engine, request())
    forget_device(engine)
    (other := request(**root)).peer = LocalPeer(engine, request().block_hashes())
    run(engine, other)
    assert other.num_cached_tokens == 0


def test_a_context_longer_than_the_host_tier_keeps_its_head_there(tiny_model):
    block_bytes = make_engine(tiny_model).runner.copier.block_bytes[0]
    engine = make_engine(tiny_model, kv_offloading_size=10.5 * block_bytes / 2**30)
    run(engine, make_request(prompt := random_ids(500)))
    forget_device(engine)
    run(engine, again := make_request(prompt))
    assert again.num_cached_tokens == 10 * BLOCK_SIZE


def test_a_sequence_keeps_its_turn_while_it_loads(tiny_model):
    engine = make_engine(tiny_model, max_num_seqs=1, kv_offloading_size=0.001)
    run(engine, make_request())
    forget_device(engine)
    assert list(run(engine, make_request(), make_sequence("later", [1, 2, 3])).finished) == [
        "request",
        "later",
    ]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_host_memory_outlasts_a_sleep(tiny_model, backend):
    engine = make_engine(tiny_model, backend=backend, kv_offloading_size=0.001)
    engine.add(first := make_request())
    while engine.sequences:  # its last save is still under way
        engine.step()
    engine.sleep()
    engine.wake()
    engine.add(again := make_request())
    while engine.has_work:
        engine.step()
    assert again.num_cached_tokens == NUM_CACHED and again.token_ids == first.token_ids


def test_other_streams_go_on_while_a_load_hangs_and_it_is_given_up(tiny_model, computed, monkeypatch):
    holder, engine, is_freed = make_engine(tiny_model), make_engine(tiny_model), threading.Event()
    run(holder, make_request())
    peer = (waiting := make_request()).peer = LocalPeer(holder, make_request().block_hashes())
    fetch = peer.fetch
    peer.fetch = lambda chunks: (rows for rows in fetch(chunks) if is_freed.wait())
    engine.add(waiting), engine.add(make_sequence("other", [1, 2, 3], 20))
    trace = Trace(engine)
    while "other" not in trace.finished:
        trace.step()
    assert waiting.slot is None and not trace.outputs["request"]
    monkeypatch.setattr(tiers, "_STALL_S", 0)
    while not trace.outputs["request"]:
        trace.step()
    is_freed.set()  # its blocks have other uses by now
    engine.tiers._slow_loaders.shutdown()
    assert_same(trace.finish(), computed)
    assert waiting.num_cached_tokens == 0 and peer.is_closed


def test_a_peer_that_dies_halfway_leaves_what_it_has_given(tiny_model, computed):
    holder, engine = make_engine(tiny_model), make_engine(tiny_model)
    run(holder, make_request())
    peer = (sequence := make_request()).peer = LocalPeer(holder, make_request().block_hashes())
    engine.runner.copier.chunk_blocks, lives = [1], iter([True, True])

    def fetch(chunks):
        for chunk in chunks:
            if not next(lives, False):
                raise CopyError
            yield holder.tiers.reader.read(chunk.group, chunk.hashes)

    peer.fetch = fetch
    assert_same(run(engine, sequence), computed)
    assert sequence.num_cached_tokens == 2 * BLOCK_SIZE


def test_a_tier_that_is_slower_than_computing_is_left_alone(tiny_model, tmp_path):
    on_disk(tiny_model, tmp_path, make_request())
    engine = make_engine(tiny_model, kv_offloading_dir=str(tmp_path))
    run(engine, make_sequence("for the pacer", random_ids(100, seed=1)))
    engine.tiers.meter.loaded("disk", 1 << 20, seconds=1e6)
    run(engine, sequence := make_request())
    assert sequence.num_cached_tokens == 0


def test_a_block_that_is_reused_while_it_is_read_is_not_given_out():
    pool, hashes = BlockPool(2), [b"a", b"b"]
    blocks, _ = pool.share_or_allocate(hashes)
    for block, block_hash in zip(blocks, hashes, strict=True):
        pool.publish(block, block_hash)
    pool.release(blocks)

    def copy(blocks):
        pool.publish(pool.allocate(), b"b")  # the same block and hash, but it has been written meanwhile
        return blocks

    assert _read_unheld(pool, copy, hashes) == blocks[:1]


def test_a_file_has_the_documented_format(tiny_model, tmp_path):
    engine, _ = on_disk(tiny_model, tmp_path, make_request())
    content = (file := file_of(tmp_path, 1)).read_bytes()
    fingerprint, block_hash = engine.runner.info.fingerprint.encode(), make_request().block_hashes()[1]
    expected = (
        b"HRKV",
        1,
        fingerprint,
        engine.tiers.layout,
        block_hash,
        0,
        len(content) - 88,
        zlib.crc32(content[88:]),
    )
    assert struct.unpack_from("<4sI32s16s16sIQI", content) == expected
    assert file.stat().st_mode & 0o077 == file.parent.stat().st_mode & 0o077 == 0


DAMAGE = {
    "a flipped bit": lambda data, other: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "cut short": lambda data, other: data[:-1],
    "empty": lambda data, other: b"",
    "a later version": lambda data, other: data[:4] + b"\2" + data[5:],
    "other weights": lambda data, other: data[:8] + b"x" + data[9:],
    "another block": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_foreign_file_is_a_miss_and_is_written_anew(tiny_model, tmp_path, computed, damage):
    on_disk(tiny_model, tmp_path, make_request())
    for file in (file_of(tmp_path, 2), file_of(tmp_path, 3)):
        file.write_bytes(DAMAGE[damage](file.read_bytes(), file_of(tmp_path, 0).read_bytes()))
    for num_cached in (2 * BLOCK_SIZE, NUM_CACHED):
        _, trace = on_disk(tiny_model, tmp_path, sequence := make_request())
        assert_same(trace, computed)
        assert sequence.num_cached_tokens == num_cached


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"dtype": "bfloat16"}, {"kv_cache_dtype": "fp8"}, {"image_processor": "other"}]
)
def test_another_model_or_format_finds_nothing(tiny_model, tmp_path, change):
    on_disk(tiny_model, tmp_path / "blocks", make_request(), dtype="int16")
    other = save_tiny_model(tmp_path / "other", **change) if "seed" in change else tiny_model
    settings = {"dtype": "int16"} | ({} if "seed" in change else change)
    on_disk(other, tmp_path / "blocks", sequence := make_request(), **settings)
    assert sequence.num_cached_tokens == 0


def test_the_folder_is_bounded_keeps_recent_heads_and_leaves_other_files(tiny_model, tmp_path):
    on_disk(tiny_model, tmp_path, make_request())
    (notes := file_of(tmp_path, 0).with_name("notes.txt")).write_text("mine")
    bound = 6 * disk._on_disk(file_of(tmp_path, 0).stat().st_size)
    settings, other = {"kv_offloading_dir_size": bound / 2**30}, random_ids(75, seed=5)
    engine, _ = on_disk(tiny_model, tmp_path, make_request(other), **settings)
    assert len(list(tmp_path.glob("*/*.kv"))) == 6 and notes.read_text() == "mine"
    requests = [make_request(other), make_request()]
    reported = engine.tiers.take_disk_changes(is_whole=True)["disk"]
    assert reported.keys() == set(
        filter(is_sampled, [*requests[0].block_hashes(), *requests[1].block_hashes()[:2]])
    )
    on_disk(tiny_model, tmp_path, *requests, **settings)
    assert [each.num_cached_tokens for each in requests] == [NUM_CACHED, 2 * BLOCK_SIZE]


def test_replicas_have_a_folder_each_and_a_new_one_takes_its_models(tiny_model, tmp_path):
    blocks, other = tmp_path / "blocks", save_tiny_model(tmp_path / "other", seed=1)
    first = make_engine(other, kv_offloading_dir=str(blocks))
    second, _ = on_disk(tiny_model, blocks, make_request())
    unlock_folder(first)
    third, _ = on_disk(tiny_model, blocks)
    assert first.tiers.disk.folder != second.tiers.disk.folder == third.tiers.disk.folder


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_costs_only_the_tier(tiny_model, tmp_path, computed, monkeypatch, caplog):
    engine = make_engine(tiny_model, kv_offloading_size=0.001, kv_offloading_dir=str(tmp_path))
    third = disk.Key(engine.tiers.layout, 0, make_request().block_hashes()[2])
    (engine.tiers.disk.folder / third.name).symlink_to("/dev/full")
    monkeypatch.setattr(disk, "_REST_S", 0)
    for num_files in (2, 4):  # the failed file is removed, so the second time there is room
        assert_same(run(engine, make_request()), computed)
        forget_device(engine)
        assert len(list(tmp_path.glob("*/*.kv"))) == num_files
    assert hit_tokens(engine) == {"host": NUM_CACHED} and caplog.text.count("No space left") == 1


def test_settings_that_cannot_work_are_refused(tiny_model):
    with pytest.raises(StartupError, match=r"--kv-offloading-dir .* cannot be used: Not a directory"):
        make_engine(tiny_model, kv_offloading_dir=str(tiny_model / "config.json" / "blocks"))
    with pytest.raises(StartupError, match="--kv-offloading-size is more than this node's"):
        make_engine(tiny_model, kv_offloading_size=1e6)
    with pytest.raises(StartupError, match="too small for one block"):
        make_engine(tiny_model, kv_offloading_size=1e-9)
