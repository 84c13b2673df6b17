"""Decides which of a row's keys go into its request, and which are copied to its output."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from difflib import get_close_matches
from functools import cache

from headrace.client.jobs.csv_input import COLUMNS, column_named, fold
from headrace.client.jobs.records import OPENAI_OUTPUT_FIELDS, OUTPUT_FIELDS
from headrace.client.jobs.rows import Json, Row
from headrace.client.jobs.values import as_json, as_string, is_missing, with_whole_numbers
from headrace.protocol.errors import InvalidRequestError
from headrace.protocol.neutral import ANY, NEUTRAL_VALUES

_OPENAI_KEYS = ("method", "url", "body")
_SOURCES = frozenset({"prompt", "messages", "body"})
_COUNTS = ("max_tokens", "top_k", "seed")
_COUNT_AS_TEXT = re.compile(r"\s*(-?[0-9]{1,20})([.,]00?)?\s*")  # not 1.000, which may be a thousand
_OTHER_APIS_NAMES = {
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "stop_sequences": "stop",
    "system_prompt": "system",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "regex",
    "guided_grammar": "grammar",
    "temp": "temperature",
}
_MIN_SIMILARITY = 0.88  # `max_tokems` is 0.89 of `max_tokens`, and `prompt_id` 0.86 of `prompt`
_MIN_SIMILAR_LENGTH = 6  # or `speed` would be taken for `seed`


def respell(row: Row, keep: Collection[str]) -> Row:
    """Reads the keys `Prompt`, `ID` and `maxTokens` as a CSV header's are read."""
    is_openai_batch = "body" in row.fields and not row.fields.keys() & {"prompt", "messages"}
    if is_openai_batch or all(column_named(key) in (key, None) for key in row.fields):
        return row
    fields, extras = dict(row.fields), dict(row.extras)
    for key, value in row.fields.items():
        name = column_named(key)
        if not name or name == key or name in fields or key in keep:
            continue
        if name != "id":
            fields[name] = fields.pop(key)
            if key in extras:
                extras[name] = extras.pop(key)
        elif not row.has_own_id:
            del fields[key]
            extras.pop(key, None)
            if not is_missing(value):
                row = replace(row, id=as_json(value), has_own_id=True)
    return replace(row, fields=fields, extras=extras)


class Keys:
    """Made from every key of a file, so that each has the same fate and output name in all rows."""

    def __init__(
        self, names: Collection[str], keep: Collection[str], is_csv: bool, is_openai_batch: bool
    ) -> None:
        keep = {name if name in names else column_named(name) or name for name in keep}
        if names and (absent := sorted(keep - {*names, "id"})):
            raise InvalidRequestError(f"No row has `{absent[0]}` to keep.")
        sendable = _OPENAI_KEYS if is_openai_batch else COLUMNS if is_csv else _request_fields()
        self._sent = {*sendable} - {"id", *keep}
        if not self._sent.intersection(_SOURCES, names):  # a row's only prompt is sent even if it is kept
            self._sent |= _SOURCES.intersection(sendable)
        copied = [name for name in names if name in keep or name not in self._sent]
        self.output_names = _output_names(copied, OPENAI_OUTPUT_FIELDS if is_openai_batch else OUTPUT_FIELDS)

        self.warnings: list[str] = []
        self._faults: dict[str, str] = {}
        for name in copied:
            if name in keep or not (meant := _resembled_field(name)):
                continue
            if is_openai_batch:
                doubt = f"`{name}` is not sent, since it is outside `body`."
            elif meant == name:
                doubt = f"`{name}` is not sent: only a row of JSON or Parquet can set it."
            else:
                doubt = f"`{name}` is not a request field. Did you mean `{meant}`?"
            doubt = as_string(f"{doubt} If it is only for the output, add --keep {name!r}.")
            if is_csv or is_openai_batch:  # where other keys have never failed a row
                self.warnings.append(doubt)
            else:
                self._faults[name] = doubt
                self.warnings.append(f"{doubt} Rows that have it fail.")

    def divide(self, row: Row) -> Row:
        """The row with its request in `fields`, and the rest in `extras` under their output names."""
        given = {name: value for name, value in row.fields.items() if not is_missing(value)}
        fault = row.fault or next((self._faults[name] for name in given if name in self._faults), "")
        fields = _with_counts({name: value for name, value in given.items() if name in self._sent})
        if isinstance(fields.get("body"), dict):
            fields["body"] = _with_counts(fields["body"])
        if infinite := [name for name, value in fields.items() if value in (math.inf, -math.inf)]:
            fault = fault or f"Its `{infinite[0]}` is infinite."
        values = row.fields | row.extras
        extras = {self.output_names[key]: value for key, value in values.items() if key in self.output_names}
        return replace(row, fields=fields, extras=extras, fault=fault)


def _with_counts(fields: Json) -> Json:
    """Whole numbers as integers, however they are written: 3.0, "3", or "3,0" with a decimal comma."""
    fields = with_whole_numbers(fields)
    for name in _COUNTS:
        if isinstance(text := fields.get(name), str) and (found := _COUNT_AS_TEXT.fullmatch(text)):
            fields[name] = int(found[1])
    return fields


def _output_names(names: Iterable[str], reserved: frozenset[str]) -> dict[str, str]:
    """A key that is named like an output field, in any case, gets `input_` in front until it is unique."""
    renamed = {name: as_string(name) for name in names}
    taken = {name.lower() for name in renamed} | reserved
    for name, output_name in renamed.items():
        if name.lower() in reserved:
            while output_name.lower() in taken:
                output_name = f"input_{output_name}"
            taken.add(output_name.lower())
            renamed[name] = output_name
    return renamed


@cache
def _request_fields() -> frozenset[str]:
    """With the fields of other servers that would change an answer, so that the cluster refuses them."""
    from headrace.protocol.requests import StreamRequest

    unsupported = {name for name, values in NEUTRAL_VALUES.items() if values is not ANY}
    return frozenset({"system", *StreamRequest.model_fields, *unsupported - {"documents"}})


def _resembled_field(name: str) -> str | None:
    """The request field that `name` probably stands for."""
    fields = {fold(each): each for each in sorted(_request_fields())}
    fields |= {fold(other): ours for other, ours in _OTHER_APIS_NAMES.items()}
    folded = fold(name)
    if name in OUTPUT_FIELDS:
        return None
    if folded in fields:
        return fields[folded]
    for known, field in fields.items():
        is_plural = len(known) > 1 and folded.removesuffix("s") == known.removesuffix("s")
        is_shuffled = folded[:1] == known[0] and sorted(folded) == sorted(known)
        if is_plural or is_shuffled:
            return field
    long_enough = [known for known in fields if len(known) >= _MIN_SIMILAR_LENGTH]
    close = get_close_matches(folded, long_enough, n=1, cutoff=_MIN_SIMILARITY)
    return fields[close[0]] if close else None
