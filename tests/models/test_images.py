import io
import random

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from headrace.models.files import fetch_model
from headrace.models.images import open_image, read_tiling
from headrace.models.vision import VisionEncoder
from headrace.protocol.errors import InvalidRequestError
from tests.serving import SMOLVLM, image_file


@pytest.fixture(scope="module")
def folder():
    return fetch_model(SMOLVLM)


def noise(*size):
    return Image.frombytes("RGB", size, random.Random(0).randbytes(3 * size[0] * size[1]))


@pytest.mark.parametrize("size", [(300, 100), (77, 305), (2000, 1), (64, 64)])
def test_tiles_and_placeholder_are_those_of_transformers(folder, size):
    images = Idefics3ImageProcessorPil.from_pretrained(folder)
    processor = Idefics3Processor(images, AutoTokenizer.from_pretrained(folder), image_seq_len=64)
    image, tiling = noise(*size), read_tiling(folder)
    expected, grid = processor(images=[image], text="<image>"), tiling.grid(image, low_detail=False)
    assert tiling.placeholder(*grid) == processor.tokenizer.decode(expected["input_ids"][0])
    tiles = np.stack(tiling.tiles(image, *grid)).transpose(0, 3, 1, 2)
    assert np.abs(tiles / np.float32(127.5) - 1 - expected["pixel_values"][0]).max() < 1e-5


@torch.no_grad()
def test_a_tiles_embeddings_are_those_of_transformers(folder):
    tile = noise(512, 512)
    pixels = torch.from_numpy(np.array(tile)).permute(2, 0, 1)[None, None] / 127.5 - 1
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    expected = model.model.get_image_features(pixels).pooler_output[0]
    actual = VisionEncoder(folder, read_tiling(folder), "cpu").encode(tile)
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_files_as_cameras_and_editors_save_them():
    turned = Image.Exif()
    turned[0x0112] = 6
    assert open_image(image_file("red", (30, 20), format="JPEG", exif=turned)).size == (20, 30)
    assert open_image(image_file((0, 0, 0, 0), mode="RGBA")).getpixel((0, 0)) == (255, 255, 255)
    assert open_image(image_file(0x8080, mode="I;16")).getpixel((0, 0)) == (128, 128, 128)
    assert open_image(image_file("red", format="GIF")).getpixel((0, 0)) == (255, 0, 0)


def test_broken_and_oversized_files():
    noise(64, 64).save(whole := io.BytesIO(), "PNG")
    huge = image_file(0, (8000, 8000), mode="1")
    for data, cause in [(b"", "PNG, JPEG"), (whole.getvalue()[:999], "damaged"), (huge, "50,000,000 pixels")]:
        with pytest.raises(InvalidRequestError, match=cause):
            open_image(data)
