"""Versions of the weights in one engine, and its sleep."""

import json
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.engine.engine import Engine
from headrace.protocol.errors import StartupError
from tests.engine.driving import engine_config, generated, make_sequence, random_ids
from tests.engine.updating import add_weights
from tests.models.prediction_heads import save_with_head
from tests.models.shapes import SHAPES
from tests.tiny_models import load_with_transformers, save_tiny_model

BACKENDS = ["cpu", "reference", "transformers"]


def request(weights="", id=None, speculative=False):
    sequence = make_sequence(id or weights or "old", random_ids(20) * 2, 30, seed=5)
    sequence.weights, sequence.root_hash, sequence.speculative = weights, weights.encode(), speculative
    return sequence


def finish(engine, *sequences):
    for sequence in sequences:
        engine.add(sequence)
    while engine.has_work:
        engine.step()
    return list(map(generated, sequences))


def alone(folder, **settings):
    return finish(Engine(folder, engine_config(**settings)), request())[0]


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("other"), seed=1, max_shard_size="200KB")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(("grouped", {"backend": backend}) for backend in BACKENDS),
        ("gemma3", {"quantize": "int8"}),
        ("qwen3-next", {}),
        ("qwen3-moe", {"backend": "reference", "quantize": "int4"}),
    ],
)
def test_a_sequence_ends_on_the_weights_that_it_began_with(tmp_path, name, settings):
    old, new = (save_tiny_model(tmp_path / str(seed), seed=seed, **SHAPES[name]) for seed in range(2))
    expected = [alone(old, **settings), alone(new, **settings)]
    assert expected[0] != expected[1]

    engine = Engine(old, engine_config(**settings))
    engine.add(first := request(speculative=True))
    for _ in range(6):
        engine.step()
    add_weights(engine, "new", new)
    shutil.rmtree(new)
    engine.add(second := request("new", speculative=True))
    finish(engine)
    assert [generated(first), generated(second)] == expected and second.num_cached_tokens == 0
    engine.runner.weights.drop("")
    assert finish(engine, again := request("new")) == expected[1:] and again.num_cached_tokens


def test_both_versions_make_progress(tiny_model, other_model):
    engine = Engine(tiny_model, engine_config())
    add_weights(engine, "new", other_model)
    for weights in ("", "new"):
        engine.add(request(weights))
    assert len({id for _ in range(12) for id in engine.step().sequence_ids}) == 2


def test_a_prediction_head_is_updated_with_its_model(tmp_path):
    folder = save_with_head(tmp_path, "deepseek-v3", agrees=True)
    engine = Engine(folder, engine_config(mtp=True))
    engine.speculator._draft_share = 0.05  # as in a model with many layers
    add_weights(engine, "new", folder)
    engine.runner.weights.drop("")
    assert finish(engine, request("new", speculative=True)) == [alone(folder)]
    assert engine.speculator.num_accepted


def change_config(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def change_tensors(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


DOWN = "model.layers.1.mlp.down_proj.weight"
FAULTS = {
    "damaged": lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"),
    "no tensor model.layers.1.mlp.down": lambda folder: change_tensors(folder, lambda all: all.pop(DOWN)),
    "shape|cannot load": lambda folder: change_tensors(
        folder, lambda all: all.update({DOWN: torch.ones(2, 2)})
    ),
    "NaN or an infinity": lambda folder: change_tensors(folder, lambda all: all[DOWN][3, 3].fill_(torch.inf)),
    "its rms_norm_eps is 0.5": lambda folder: change_config(folder, rms_norm_eps=0.5),
    "more layers": lambda folder: change_tensors(
        folder, lambda all: all.update({"model.layers.2.input_layernorm.weight": torch.ones(64)})
    ),
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bad_checkpoint_is_refused_and_the_old_weights_serve_on(tiny_model, tmp_path, backend):
    engine = Engine(tiny_model, engine_config(backend=backend))
    before = finish(engine, request())
    for number, (cause, damage) in enumerate(FAULTS.items()):
        damage(folder := shutil.copytree(tiny_model, tmp_path / str(number)))
        with pytest.raises(StartupError, match=cause):
            add_weights(engine, "bad", folder)
    assert "bad" not in engine.runner.weights and finish(engine, request()) == before


def test_what_a_trainer_changes_in_a_config_is_no_fault(tiny_model, tmp_path):
    change_config(
        shutil.copytree(tiny_model, tmp_path / "new"), use_cache=False, pad_token_id=3, dtype="bfloat16"
    )
    engine = Engine(tiny_model, engine_config())
    add_weights(engine, "new", tmp_path / "new")
    assert finish(engine, request("new")) == [alone(tiny_model)]


def test_weights_that_cannot_be_copied_in_place_are_refused(tmp_path):
    tied = save_tiny_model(tmp_path / "tied", tie_word_embeddings=True)
    change_config(untied := save_tiny_model(tmp_path / "untied"), tie_word_embeddings=True)
    with pytest.raises(StartupError, match="laid out otherwise"):
        add_weights(Engine(tied, engine_config(backend="reference")), "new", untied)


@pytest.mark.parametrize("backend", BACKENDS)
def test_sleep_loses_the_cache_and_nothing_else(tiny_model, other_model, backend):
    engine = Engine(tiny_model, engine_config(backend=backend, draft_model=str(other_model)))
    before = finish(engine, request(speculative=True))
    assert engine.cache.take_changes()
    engine.sleep()
    assert set(engine.cache.take_changes().values()) == {False}
    assert not engine.step().sequence_ids
    add_weights(engine, "new", other_model)
    engine.wake()
    assert finish(engine, again := request(speculative=True)) == before and again.num_cached_tokens == 0
    assert finish(engine, request("new")) == [alone(other_model, backend=backend)]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_sleep_and_dropping_give_the_memory_back(tmp_path, backend):
    wide = {"vocab_size": 60_000, "hidden_size": 256, "num_hidden_layers": 1}
    engine = Engine(save_tiny_model(tmp_path, **wide), engine_config(backend=backend, max_num_seqs=2))
    finish(engine, request())
    before = psutil.Process().memory_info().rss
    engine.runner.weights.drop("")
    engine.sleep()
    assert before - psutil.Process().memory_info().rss > 50 << 20  # the cpu back end's weights take 61 MB


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_version_follows_a_file_that_is_written_again(tiny_model, tmp_path, backend):
    old, new = shutil.copytree(tiny_model, tmp_path / "old"), save_tiny_model(tmp_path / "new", seed=1)
    expected = [alone(folder, backend=backend) for folder in (old, new)]
    engine = Engine(old, engine_config(backend=backend))
    add_weights(engine, "new", new)
    third = save_tiny_model(tmp_path / "third", seed=2)
    for folder in (old, new):
        shutil.copyfile(third / "model.safetensors", folder / "model.safetensors")
    assert finish(engine, request(), request("new")) == expected


@pytest.mark.parametrize("name", ["model.layers.7.input_layernorm.weight", f"{DOWN[:-7]}.lora_A.weight"])
def test_a_tensor_that_has_no_place_is_refused_unless_the_first_weights_have_it(tiny_model, tmp_path, name):
    change_tensors(
        shutil.copytree(tiny_model, new := tmp_path / "new"), lambda all: all.update({name: torch.ones(64)})
    )
    with pytest.raises(StartupError, match=f"no place for {name}"):
        add_weights(Engine(tiny_model, engine_config()), "new", new)
    add_weights(Engine(new, engine_config()), "new", new)


@pytest.mark.parametrize(
    ("shape", "backend"),
    [
        *(("tied", backend) for backend in BACKENDS),
        ("qwen3-moe", "cpu"),
        *(pytest.param(name, "reference", marks=pytest.mark.slow) for name in SHAPES),
    ],
)
def test_a_state_dict_is_the_same_weights_as_its_saved_checkpoint(tmp_path, shape, backend):
    model = save_tiny_model(tmp_path / "model", **SHAPES.get(shape, {"tie_word_embeddings": True}))
    tensors = {name: each.clone() for name, each in load_with_transformers(model).state_dict().items()}
    save_file(tensors, shutil.copytree(model, tmp_path / "new") / "model.safetensors")
    engine = Engine(model, engine_config(backend=backend))
    add_weights(engine, "new", tmp_path / "new")
    assert finish(engine, request("new")) == finish(engine, request())
