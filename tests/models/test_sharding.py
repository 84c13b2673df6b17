"""What a rank reads. tests/engine/test_ranks.py checks what the ranks compute together."""

from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.models import checkpoint
from headrace.models.config import read_config
from headrace.models.families import load_decoder
from headrace.models.sharding import Shard
from headrace.models.source import Source
from headrace.ops.reference.backend import ReferenceBackend
from headrace.protocol.errors import StartupError
from tests.models.shapes import SHAPES
from tests.tiny_models import save_tiny_model

# Every rank has these whole.
WHOLE = ("embed_tokens", "lm_head", "norm", ".gate.", "router", "_a_proj", "shared_expert_gate")
ADDED_ONCE = ("o_proj.bias", "down_proj.bias", "down_proj_bias")


def load_rank(folder, rank):
    backend = ReferenceBackend("cpu", "float32")
    load_decoder(Source(read_config(folder), checkpoint.Checkpoint(folder), backend, 64, Shard(rank, 2)))


@pytest.mark.parametrize("name", ["phi3", "gpt-oss", "granitemoe", "qwen3-next", "qwen3.5", "deepseek-v3"])
def test_a_rank_reads_its_share_and_no_more(tmp_path, monkeypatch, name):
    sizes = {
        name: each.numel()
        for name, each in load_file(save_tiny_model(tmp_path, **SHAPES[name]) / "model.safetensors").items()
    }
    sizes_read = Counter()
    read_raw = checkpoint.Checkpoint.read_raw

    def counting(self, name, *shape, part=()):
        sizes_read[name] += (tensor := read_raw(self, name, *shape, part=part)).numel()
        return tensor

    monkeypatch.setattr(checkpoint.Checkpoint, "read_raw", counting)
    load_rank(tmp_path, 1)
    for name, size in sizes.items():
        if any(part in name for part in WHOLE):
            assert sizes_read[name] >= size, name
        elif not name.endswith(ADDED_ONCE):
            assert sizes_read[name] == size // 2, name


@pytest.mark.parametrize(
    ("num_ranks", "heads"), [(2, [[0, 1], [2, 3]]), (8, [[rank // 2] for rank in range(8)])]
)
def test_kv_heads_are_divided_or_repeated(num_ranks, heads):
    assert [list(Shard(rank, num_ranks).divide_kv_heads(4)) for rank in range(num_ranks)] == heads
    with pytest.raises(StartupError, match="does not divide the model's num_key_value_heads of 3"):
        Shard(0, num_ranks).divide_kv_heads(3)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (
            "self_attn.q_proj",
            torch.ones(128, 64),
            r"has shape \(128, 64\), but config.json implies \(64, 64\)",
        ),
        ("mlp.down_proj", torch.ones(64, 96), r"has shape \(64, 96\), but config.json implies \(64, 128\)"),
        ("mlp.up_proj", torch.ones(128, 64, dtype=torch.int8), "is int8"),
        ("self_attn.v_proj", None, "have no tensor model.layers.1.self_attn.v_proj.weight"),
    ],
)
def test_a_share_is_checked_like_a_whole_tensor(tmp_path, name, tensor, message):
    file = save_tiny_model(tmp_path) / "model.safetensors"
    tensors = load_file(file) | {f"model.layers.1.{name}.weight": tensor}
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, file)
    with pytest.raises(StartupError, match=message):
        load_rank(tmp_path, 1)
