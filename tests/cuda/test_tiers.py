"""Blocks that have been to host memory, a disk and a peer, through the device's own copies."""

import pytest

from tests.cuda.test_hybrids import SMALL
from tests.engine.moving import NUM_CACHED, assert_same_from_every_tier
from tests.models.shapes import SHAPES
from tests.tiny_models import save_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.mark.parametrize(
    ("shape", "kv_cache_dtype"),
    [(SHAPES["gemma3"], "fp8"), (SHAPES["deepseek-v3"], "auto"), (SHAPES["qwen3-next"] | SMALL, "auto")],
    ids=["windowed-fp8", "latent", "recurrent"],
)
def test_moved_blocks_give_the_same_logits(tmp_path, cuda, shape, kv_cache_dtype):
    settings = {"max_model_len": 96, "max_num_batched_tokens": NUM_CACHED, "kv_cache_dtype": kv_cache_dtype}
    model = save_tiny_model(tmp_path / "model", **shape)
    assert_same_from_every_tier(model, tmp_path / "blocks", repeatable=True, **cuda, **settings)
