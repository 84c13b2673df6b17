"""Shared by the tests of the parts around the engine."""

import asyncio
import io
import json
import secrets
import time

from PIL import Image

from headrace.protocol.spec import StreamSpec

MODEL = "smollm"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2, MINILM = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
ADMIN_ROUTES = [
    ("POST", "/v1/load_lora_adapter"),
    ("POST", "/v1/unload_lora_adapter"),
    ("POST", "/update_weights_from_disk"),
    ("POST", "/v1/weight_uploads"),
    ("POST", "/v1/weight_uploads/a/0"),
    ("POST", "/update_weights_from_upload"),
    ("POST", "/sleep"),
    ("POST", "/wake_up"),
    ("GET", "/is_sleeping"),
    ("POST", "/v1/models"),
    ("DELETE", "/v1/models/other"),
]


def make_spec(**fields):
    defaults = {
        "index": 0,
        "fingerprint": "f",
        "created": time.time(),
        "prompt_ids": [1, 2, 3],
        "max_tokens": 50,
    }
    return StreamSpec(id=secrets.token_hex(16), **defaults | fields)


def user(text):
    return [{"role": "user", "content": text}]


def image_file(colour, size=(64, 64), mode="RGB", format="PNG", **options):
    Image.new(mode, size, colour).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def sse_data(text):
    """The JSON of each server-sent event. NaN and Infinity fail."""
    lines = [line[6:] for line in text.splitlines() if line.startswith("data: ") and line != "data: [DONE]"]
    return [json.loads(line, parse_constant=lambda name: 1 / 0) for line in lines]


def eventually(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


async def until(condition, timeout=30):
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.005)


def is_idle(client):
    state = client.cluster()
    load = sum(each["running"] + each["queued"] + each["kv_used_tokens"] for each in state["replicas"])
    return load + state["router"]["open"] == 0
