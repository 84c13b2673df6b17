"""The other ways in which vLLM lets a flag be written."""

import json
from contextlib import suppress
from typing import Any

from typer.core import TyperCommand

from headrace.protocol.errors import StartupError

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-q": "--quantization",
}
_LISTS = ("--api-key", "--served-model-name", "--allowed-media-domains")


class VllmSpellings(TyperCommand):
    """Short flags, underscores, `--flag.key VALUE` for a JSON field, and `--flag A B` for a list."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.params if each.param_type_name == "option"]
        valued = {flag for each in options if not getattr(each, "is_flag", False) for flag in each.opts}
        return super().parse_args(ctx, _respell(args, valued))


def _respell(arguments: list[str], valued: set[str]) -> list[str]:
    """`valued` are the flags that take a value."""
    result: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    waiting, adapters = list(arguments), list[str]()
    has_model = any(each.partition("=")[0] == "--model" for each in arguments)
    while waiting and waiting[0] != "--":
        word = waiting.pop(0)
        if not word.startswith("-"):
            has_model = True
            result.append(word)
            continue
        name, equals, value = word.partition("=")
        name, _, key = name.partition(".")
        flag = _SHORT.get(name, name.replace("_", "-"))
        if flag not in valued or not (equals or waiting):
            result.append(flag + equals + value)
            continue
        values = [value if equals else waiting.pop(0)]
        if flag == "--lora-modules" and not key:
            while (
                waiting
                and not waiting[0].startswith("-")
                and ("=" in waiting[0] or waiting[0].startswith("{"))
            ):
                values.append(waiting.pop(0))
            adapters += values
            continue
        while flag in _LISTS and waiting and not waiting[0].startswith("-") and _takes_more(flag, has_model):
            values.append(waiting.pop(0))
        if key:
            _set_field(objects.setdefault(flag, {}), key, values[0])
        else:
            result += _joined(flag, values, arguments)
    if adapters:
        result += ["--lora-modules", adapters[0] if len(adapters) == 1 else json.dumps(adapters)]
    return [*result, *(f"{flag}={json.dumps(fields)}" for flag, fields in objects.items()), *waiting]


def _takes_more(flag: str, has_model: bool) -> bool:
    """Without a model, the next word may be that. A key must never be taken for one, and sent to the Hub."""
    if flag == "--api-key" and not has_model:
        raise StartupError("The word after --api-key's value could be a key or a model. Put the model first.")
    return has_model


def _joined(flag: str, values: list[str], arguments: list[str]) -> list[str]:
    first, *others = values
    if others and flag == "--served-model-name":
        raise StartupError("--served-model-name takes one name.")
    if others and flag == "--api-key":
        if any(each.replace("_", "-").startswith("--api-keys") for each in arguments):
            raise StartupError("Give several keys either to --api-key or to --api-keys.")
        return [flag, first, "--api-keys", ",".join(others)]
    return [flag, ",".join(values)]


def _set_field(fields: dict[str, Any], key: str, text: str) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        if not isinstance(fields.get(parent), dict):
            fields[parent] = {}
        fields = fields[parent]
    fields[name] = text
    with suppress(ValueError):
        fields[name] = json.loads(text)
