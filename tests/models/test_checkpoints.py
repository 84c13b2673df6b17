"""A checkpoint that transformers loads gives the same logits here, however it was saved."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from transformers import AutoModelForCausalLM

from headrace.engine.runner import Runner
from headrace.models.checkpoint import Checkpoint
from headrace.models.config import read_config
from headrace.models.families import load_decoder
from headrace.models.sharding import Shard
from headrace.models.source import Source
from headrace.ops import probe
from headrace.ops.cpu import native
from headrace.ops.reference.backend import ReferenceBackend
from tests.engine.driving import engine_config, random_ids
from tests.models.parity import TOLERANCE
from tests.models.shapes import SHAPES
from tests.tiny_models import load_with_transformers, save_tiny_model

PROMPT = random_ids(24)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
BACKENDS = ["reference", "transformers", *(["cpu"] if native.runnable_variants() else [])]
SWAPPED = [1, 0, *range(2, 300)]
NOISE = torch.randn(300, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture
def folder(tied, tmp_path):
    return shutil.copytree(tied, tmp_path / "model")


def weights(change):
    def edit(folder):
        tensors = change(load_file(folder / "model.safetensors"))
        save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")

    return edit


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def only_the_head(folder):
    save_model(AutoModelForCausalLM.from_pretrained(folder), folder / "saved")
    (folder / "saved").replace(folder / "model.safetensors")
    assert EMBEDDING not in load_file(folder / "model.safetensors")


def stale_shards(folder):
    older = save_tiny_model(folder / "older", seed=1, max_shard_size="200KB")
    for file in older.glob("model*"):
        shutil.copy(file, folder)


def named_file(folder):
    (folder / "model.safetensors").rename(folder / "final.safetensors")
    edit_config(folder, transformers_weights="final.safetensors")


def mixed_dtypes(tensors):
    dtypes = torch.bfloat16, torch.float16, torch.float64, torch.float32, torch.bfloat16
    return {name: each.to(dtypes[i % 5]) for i, (name, each) in enumerate(tensors.items())}


EDITS = {
    "a head that differs": weights(lambda old: old | {HEAD: old[EMBEDDING][SWAPPED]}),
    "a head that is a copy": weights(lambda old: old | {HEAD: old[EMBEDDING]}),
    "only the head": only_the_head,
    "no prefix": weights(lambda old: {name.removeprefix("model."): each for name, each in old.items()}),
    "two prefixes": weights(
        lambda old: {f"model.{name}": each for name, each in (old | {HEAD: NOISE}).items()}
    ),
    "a prefix on some": weights(
        lambda old: {name.replace("model.layers", "layers"): each for name, each in old.items()}
    ),
    "a draft head": weights(
        lambda old: (
            old
            | {"draft.embed_tokens.weight": NOISE, "draft.lm_head.weight": NOISE, "a.step": torch.tensor(7)}
        )
    ),
    "mixed dtypes": weights(mixed_dtypes),
    "stale shards": stale_shards,
    "a named file": named_file,
}


@torch.no_grad()
def assert_like_transformers(folder, backends):
    expected = load_with_transformers(folder)(torch.tensor([PROMPT])).logits[0]
    for backend in backends:
        runner = Runner(folder, engine_config(backend=backend))
        actual = probe.run(runner.logits, runner.table, [probe.Chunk(PROMPT, 0, [0, 1], len(PROMPT))])
        error = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()
        assert error < TOLERANCE[runner.backend.dtype], backend


@pytest.mark.parametrize("edit", EDITS)
def test_weights_as_they_are_saved(folder, edit):
    EDITS[edit](folder)
    assert_like_transformers(folder, BACKENDS)


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3", "phi3", "gemma"])
def test_fields_that_are_left_over_from_another_family(tmp_path, kind):
    save_tiny_model(tmp_path, kind, head_dim=16)
    stated = json.loads((tmp_path / "config.json").read_text())
    foreign = {
        "attention_bias": True,
        "mlp_bias": True,
        "hidden_activation": "silu" if kind == "gemma" else "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 2,
        "final_logit_softcapping": 1.0,
        "attn_logit_softcapping": 1.0,
    }
    edit_config(tmp_path, **foreign | stated)
    assert_like_transformers(tmp_path, ["reference"])


@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral", "granitemoe", "deepseek-v3", "qwen3.5-moe"])
def test_experts_as_transformers_holds_them_in_memory(tmp_path, name):
    published = save_tiny_model(tmp_path / "published", **SHAPES[name])
    load_with_transformers(published).save_pretrained(tmp_path, save_original_format=False)
    assert set(load_file(tmp_path / "model.safetensors")) != set(load_file(published / "model.safetensors"))
    assert_like_transformers(tmp_path, ["reference"])


def test_experts_as_qwen3_vl_is_published(tmp_path):
    save_tiny_model(tmp_path, **SHAPES["qwen3-vl-moe"])
    tensors = load_file(tmp_path / "model.safetensors")
    stacked = [name for name in tensors if ".experts." in name]
    assert tensors[stacked[0]].shape in ((8, 64, 40), (8, 80, 64))
    save_file(
        tensors | {name: tensors[name].mT.contiguous() for name in stacked}, tmp_path / "model.safetensors"
    )
    assert_like_transformers(tmp_path, ["reference"])


def test_a_config_as_transformers_4_wrote_it(tmp_path):
    """It left out the defaults, and had the rotary settings at the top."""
    save_tiny_model(tmp_path, "gemma", head_dim=16, num_key_value_heads=4, tie_word_embeddings=True)
    stated = json.loads((tmp_path / "config.json").read_text())
    del stated["tie_word_embeddings"], stated["rope_parameters"], stated["rms_norm_eps"]
    older = {"hidden_act": "gelu", "hidden_activation": None, "rope_theta": 500.0, "rope_scaling": None}
    (tmp_path / "config.json").write_text(json.dumps(stated | older))
    assert_like_transformers(tmp_path, ["reference"])


@pytest.mark.parametrize(
    ("edit", "is_shared"),
    [("a head that differs", False), ("a head that is a copy", True), ("only the head", True)],
)
def test_a_rank_finds_the_head_and_keeps_equal_ones_once(folder, edit, is_shared):
    EDITS[edit](folder)
    backend = ReferenceBackend("cpu", "float32")
    decoder = load_decoder(Source(read_config(folder), Checkpoint(folder), backend, 64, Shard(1, 2)))
    assert decoder.head.weight.equal(load_file(folder / "model.safetensors")[HEAD])
    assert (decoder.head is decoder.embedding) == is_shared
