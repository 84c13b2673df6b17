"""A model's tokenizer, chat template and end tokens, loaded alike by the gateway and the replicas."""

from pathlib import Path
from typing import NamedTuple

from headrace.models.images.interface import ImageModel, TextOnlyError
from headrace.models.images.kinds import read_image_model
from headrace.text.chat import ChatTemplate
from headrace.text.tokenizer import Tokenizer


class ModelText(NamedTuple):
    tokenizer: Tokenizer
    template: ChatTemplate
    end_token_ids: list[int]
    images: ImageModel | None
    why_no_images: str


def load_text(
    folder: Path,
    model_id: str = "",
    source: str | None = None,
    template: str | None = None,
    tool_call_parser: str | None = None,
    reasoning_parser: str | None = None,
) -> ModelText:
    """`source` and `template` are the settings `tokenizer` and `chat_template`."""
    tokenizer = Tokenizer(source or folder, folder)
    try:
        images, why_no_images = read_image_model(folder), ""
    except TextOnlyError as reason:
        images, why_no_images = None, str(reason)
    marker = "".join(tokenizer.id_to_token(each) or "" for each in images.marker) if images else ""
    chat = ChatTemplate(folder, tokenizer, model_id, template, marker, tool_call_parser, reasoning_parser)
    end_token_ids = list(dict.fromkeys(tokenizer.end_token_ids + chat.end_token_ids))
    return ModelText(tokenizer, chat, end_token_ids, images, why_no_images)
