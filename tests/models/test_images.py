import json
import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoTokenizer, Idefics3Processor
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from headrace.api.prompts import Prompts
from headrace.models.files import fetch_model
from headrace.models.images.encoder import ImageEncoder
from headrace.models.images.files import open_image
from headrace.models.images.gemma4 import Gemma4
from headrace.models.images.kinds import read_image_model
from headrace.models.images.qwen import Qwen
from headrace.models.images.tower import Tower
from headrace.protocol.cluster import ModelInfo
from headrace.protocol.errors import InvalidRequestError, PromptTooLongError, StartupError
from headrace.protocol.requests import StreamRequest
from headrace.text.loading import load_text
from tests.image_models import (
    BEGIN_IMAGE,
    END_IMAGE,
    IMAGE,
    SHAPES,
    headrace_prompt,
    noise,
    png,
    prompts_of,
    transformers_inputs,
)
from tests.serving import SMOLVLM, image_file, user
from tests.tiny_models import load_with_transformers

MODEL = ModelInfo("f", vocab_size=300, max_model_len=512)
QWEN_IDS = {"image_token_id": 0, "vision_start_token_id": 1, "vision_end_token_id": 2}
GEMMA = {"text_config": {}, "image_token_id": 0, "boi_token_id": 1, "eoi_token_id": 2}


@pytest.fixture(scope="module")
def smolvlm():
    return fetch_model(SMOLVLM)


@pytest.mark.parametrize("size", [(300, 100), (77, 305), (2000, 1), (64, 64)])
def test_tiles_and_placeholder_are_those_of_transformers(smolvlm, size):
    images = Idefics3ImageProcessorPil.from_pretrained(smolvlm)
    processor = Idefics3Processor(images, AutoTokenizer.from_pretrained(smolvlm), image_seq_len=64)
    image, model = noise(*size), read_image_model(smolvlm)
    expected, grid = processor(images=[image], text="<image>"), model.grid(*size, low_detail=False)
    ids = model.placeholder(grid, processor.tokenizer.encode)
    assert ids == expected["input_ids"][0] and ids.count(model.token_id) == model.num_tokens(grid)
    tiles = np.stack(model.pieces(image, grid)).transpose(0, 3, 1, 2)
    assert np.abs(tiles / np.float32(127.5) - 1 - expected["pixel_values"][0]).max() < 1e-5


@torch.no_grad()
def test_a_tiles_embeddings_are_those_of_transformers(smolvlm):
    tile = noise(512, 512)
    pixels = torch.from_numpy(np.array(tile)).permute(2, 0, 1)[None, None] / 127.5 - 1
    expected = load_with_transformers(smolvlm).model.get_image_features(pixels).pooler_output[0]
    actual = ImageEncoder(smolvlm, read_image_model(smolvlm)).encode(tile)
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def sizes(count=3000):
    rng = random.Random(0)
    return [(round(7000 ** rng.random()), round(7000 ** rng.random())) for _ in range(count)]


@pytest.mark.parametrize(
    "settings",
    [
        {"patch_size": 14},
        {"min_pixels": 3136, "max_pixels": 12845056, "size": {"shortest_edge": 1, "longest_edge": 9}},
        {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}},
    ],
)
def test_qwens_grid_is_that_of_transformers(settings):
    model, processor = Qwen(QWEN_IDS, settings), Qwen2VLImageProcessorPil(**json.loads(json.dumps(settings)))
    for width, height in sizes():
        try:
            expected = processor.get_number_of_image_patches(height, width) // 4
        except ValueError:
            with pytest.raises(InvalidRequestError, match="over 200 times as long as wide"):
                model.grid(width, height, False)
        else:
            assert model.num_tokens(model.grid(width, height, False)) == expected
    assert model.num_tokens(model.grid(4000, 3000, True)) * (2 * processor.patch_size) ** 2 <= 512**2


@pytest.mark.parametrize(("stated", "low_detail", "budget"), [(280, False, 280), (1120, True, 70)])
def test_gemmas_grid_is_that_of_transformers(stated, low_detail, budget):
    model = Gemma4(GEMMA, {"max_soft_tokens": stated})
    for width, height in sizes():
        rows, columns = model.grid(width, height, low_detail)
        assert (48 * rows, 48 * columns) == get_aspect_ratio_preserving_size(height, width, 16, 9 * budget, 3)


@pytest.mark.parametrize("kind", SHAPES)
@torch.no_grad()
def test_token_ids_pixels_and_embeddings_are_those_of_transformers(image_model, kind):
    folder, parts = (
        image_model(kind),
        [noise(130, 70), "Is", " this", noise(9, 21, seed=1), noise(40, 24), "?"],
    )
    prompt, expected = headrace_prompt(folder, *parts), transformers_inputs(folder, *parts)
    assert prompt.ids == expected["input_ids"][0].tolist()

    model, inputs = read_image_model(folder), []

    class Watched(Tower):
        def module(self, prefix, *arguments):
            module = super().module(prefix, *arguments)
            if prefix != "embed_vision":
                module.register_forward_pre_hook(lambda _, given: inputs.append(given[0].squeeze(0)))
            return module

    encode, images = model.load(Watched(folder, "cpu", torch.float32)), [parts[0], *parts[3:5]]
    encoded = [encode(*model.pieces(each, model.grid(*each.size, False))) for each in images]
    pixels, layout = (
        expected["pixel_values"],
        expected.get("image_grid_thw", expected.get("image_position_ids")),
    )
    unpadded = pixels[layout[..., 0] >= 0] if kind == "gemma4" else pixels
    torch.testing.assert_close(torch.cat(inputs), unpadded, atol=1e-6, rtol=0)
    features = load_with_transformers(folder).model.get_image_features(pixels, layout)
    wanted = [features.pooler_output, *features.get("deepstack_features", ())]
    torch.testing.assert_close(list(zip(*encoded, strict=True)), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl", "gemma4"])
@torch.no_grad()
def test_a_tower_runs_in_a_gpus_dtype(image_model, kind):
    folder = image_model(kind)
    model = read_image_model(folder)
    (piece,) = model.pieces(noise(40, 24), model.grid(40, 24, False))
    exact, rounded = (
        torch.cat(model.load(Tower(folder, "cpu", dtype))(piece), dim=1)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert rounded.dtype == torch.bfloat16 and (rounded - exact).norm() < 0.06 * exact.norm()


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma4"])
def test_a_raw_prompt_and_another_template_get_the_models_own_markers(image_model, kind):
    folder, files = image_model(kind), [png(noise(16, 16))]
    request = StreamRequest(prompt="A", images=["data:,"])
    *placeholder, _ = next(prompts_of(folder).encode(request, files, MODEL)).ids
    assert placeholder == [BEGIN_IMAGE, *[IMAGE] * (len(placeholder) - 2), END_IMAGE]

    text = load_text(folder, template="{% for m in messages %}[{{ m.content }}]{% endfor %}")
    ids = next(
        Prompts(text, 0).encode(StreamRequest(messages=user("A"), images=["data:,"]), files, MODEL)
    ).ids
    assert ids == [*text.tokenizer.encode("["), *placeholder, *text.tokenizer.encode("\nA]")]


def test_a_typed_image_token_stays_text(image_model):
    prompt = headrace_prompt(image_model("qwen3_vl"), "<|image_", "pad|> <|image_pad|>", noise(16, 16))
    assert prompt.ids.count(IMAGE) == 4


def test_images_that_cannot_fit_are_refused_before_they_are_decoded(image_model):
    prompts, cut_short = prompts_of(image_model("qwen3_vl")), png(noise(64, 64))[:200]
    with pytest.raises(PromptTooLongError, match="images of 539 tokens"):
        next(prompts.encode(StreamRequest(prompt="A", images=["data:,"] * 11), [cut_short] * 11, MODEL))
    with pytest.raises(InvalidRequestError, match="damaged"):
        next(prompts.encode(StreamRequest(prompt="A", images=["data:,"]), [cut_short], MODEL))


def test_a_processors_bad_setting_is_named(image_model, tmp_path):
    shutil.copy(image_model("qwen3_vl") / "config.json", tmp_path)
    (tmp_path / "processor_config.json").write_text('{"image_processor": {"max_pixels": 0}}')
    with pytest.raises(StartupError, match="max_pixels must be a positive whole number"):
        read_image_model(tmp_path)


def test_files_as_cameras_and_editors_save_them():
    turned = Image.Exif()
    turned[0x0112] = 6
    assert open_image(image_file("red", (30, 20), format="JPEG", exif=turned)).size == (20, 30)
    assert open_image(image_file((0, 0, 0, 0), mode="RGBA")).getpixel((0, 0)) == (255, 255, 255)
    assert open_image(image_file(0x8080, mode="I;16")).getpixel((0, 0)) == (128, 128, 128)
    assert open_image(image_file("red", format="GIF")).getpixel((0, 0)) == (255, 0, 0)


def test_broken_and_oversized_files():
    huge = image_file(0, (8000, 8000), mode="1")
    for data, cause in [
        (b"", "PNG, JPEG"),
        (png(noise(64, 64))[:999], "damaged"),
        (huge, "50,000,000 pixels"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            open_image(data)
