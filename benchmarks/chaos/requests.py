"""A seeded mix of requests, with every kind of state that a move has to bring back."""

import io
import random
from typing import Any

from PIL import Image

Json = dict[str, Any]
_WORDS = ["the", "miller", "river", "wheel", "turns", "slowly", "under", "a", "grey", "sky", "밤", "🦉"]
_ITEM = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 99}}, "required": ["n"]}
_ITEM |= {"additionalProperties": False}


def _image(rng: random.Random) -> Json:
    Image.frombytes("RGB", (8, 8), rng.randbytes(192)).save(file := io.BytesIO(), "PNG")
    return {"url": file.getvalue(), "detail": "low"}


def make_document(seed: float) -> str:
    """Long enough to be pulled, and to go to a prefill replica."""
    return " ".join(random.Random(seed).choices(_WORDS[:10], k=400))


def _features(rng: random.Random, text: str) -> dict[str, Json]:
    free = {"ignore_eos": True}
    return {
        "greedy": free | {"temperature": 0},
        "sampled": free | {"top_p": 0.9, "top_k": 500},
        "penalties": free | {"temperature": 0.3, "repetition_penalty": 1.3, "frequency_penalty": 1},
        "schema": {"json_schema": {"type": "array", "minItems": 6, "maxItems": 9, "items": _ITEM}},
        "half characters": {"regex": "[🦉밤鬱]{20}", "stream_partial_tokens": True},
        "held stops": {"regex": "[éü]{200}", "stop": ["éüéüé", "üüüüüü"], "stream_partial_tokens": True},
        "image": free | {"prompt": None, "messages": text, "images": [_image(rng)]},
        "n": free | {"n": 3},
        "context key": free | {"context_key": f"user {rng.randrange(20)}"},
        "document": free | {"prompt": f"{make_document(rng.randrange(8))} {text}"},
        "speculative": free | {"temperature": 0, "speculative": True},
        "bulk": free | {"priority": 1},
        "final only": free | {"emit_tokens": False, "max_tokens": 300},
    }


def make_requests(num_streams: int, seed: int) -> list[Json]:
    rng, requests = random.Random(seed), []
    while sum(each.get("n", 1) for each in requests) < num_streams:
        text = " ".join(rng.choices(_WORDS, k=rng.randint(1, 60)))
        features = list(_features(rng, text).values())
        # Some last longer than a drain or a hang.
        max_tokens = 600 if len(requests) % 25 == 0 else rng.randint(20, 80)
        request = {"prompt": text, "seed": rng.randrange(1 << 30), "temperature": 1, "max_tokens": max_tokens}
        requests.append(request | features[len(requests) % len(features)])
    return requests
