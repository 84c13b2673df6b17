"""/v1/models in Anthropic's shape."""

from datetime import UTC, datetime
from typing import Any

Json = dict[str, Any]


def model_page(infos: list[Json]) -> Json:
    return {"data": infos, "has_more": False, "first_id": infos[0]["id"], "last_id": infos[-1]["id"]}


def model_info(card: Json) -> Json:
    """From OpenAI's shape."""
    return {
        "type": "model",
        "id": card["id"],
        "display_name": card["id"],
        "created_at": datetime.fromtimestamp(card["created"], UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": card["max_model_len"],
        "max_tokens": card["max_model_len"],
    }
