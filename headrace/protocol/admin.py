"""The bodies of the routes that change what a cluster serves. docs/api.md explains each."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, JsonValue, StrictInt, model_validator

from headrace.protocol.fields import MAX_KEY_LENGTH, Body

MAX_SHARDS = 10_000
_MAX_SETTINGS = 200


def _is_printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must have only printable characters")
    return text


Name = Annotated[str, Field(min_length=1, max_length=MAX_KEY_LENGTH), AfterValidator(_is_printable)]
Source = Annotated[str, Field(min_length=1, max_length=1024), AfterValidator(_is_printable)]
# It is sent in a header. A trainer's step number will do.
WeightVersion = Annotated[
    str,
    Field(pattern=r"^[!-~]{1,64}$"),
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
]


class LoadAdapter(Body):
    lora_name: Name
    lora_path: Source
    model: str | None = None
    base_model_name: str | None = None  # vLLM's name for `model`
    load_inplace: bool | None = None


class UnloadAdapter(Body):
    lora_name: Name
    lora_int_id: int | None = None  # vLLM's, which changes nothing there either


class UpdateWeights(Body):
    model: str | None = None
    weight_version: WeightVersion | None = None


class UpdateFromDisk(UpdateWeights):
    neutral_values = {  # noqa: RUF012
        "load_format": ("auto", "safetensors"),
        "abort_all_requests": (False,),
        "flush_cache": (True, False),  # SGLang's. No block of other weights is ever used
    }

    model_path: Source


class UpdateFromUpload(UpdateWeights):
    upload: Name
    sizes: Annotated[list[StrictInt], Field(min_length=1, max_length=MAX_SHARDS)]  # of its shards, in bytes


class Wake(Body):
    model: str | None = None


class Sleep(Wake):
    level: Annotated[int, Field(ge=1, le=2)] | None = None
    mode: Literal["wait", "abort"] | None = None


class AddModel(Body):
    """An entry of the setting `models`, which checks the rest."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue] = Field(init=False)

    model: Source
    served_model_name: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_harmless_fields(cls, data: Any) -> Any:
        """None, since its other fields are the settings."""
        if isinstance(data, dict) and len(data) > _MAX_SETTINGS:
            raise ValueError(f"has more than {_MAX_SETTINGS} settings")
        return data


class RemoveModel(Body):
    mode: Literal["wait", "abort"] | None = None
