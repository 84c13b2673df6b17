"""Converts the values that files hold to those that requests and JSON can."""

import base64
import json
import math
import re
from datetime import date, time
from decimal import Decimal
from typing import Any

from headrace.client.jobs.rows import Json

_MAX_EXACT_FLOAT = 2**53
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_json(value: Any) -> Any:
    """NaN becomes null, a date ISO 8601, bytes base64, and a byte that was not UTF-8 U+FFFD."""
    match value:
        case str():
            return _SURROGATE.sub("\ufffd", value)
        case None | int():
            return value
        case float():
            return value if math.isfinite(value) else None
        case dict():
            return {as_string(key): as_json(each) for key, each in value.items()}
        case list() | tuple():
            return [as_json(each) for each in value]
        case date() | time():
            return value.isoformat()
        case bytes():
            return base64.b64encode(value).decode()
        case Decimal():
            return f"{value:f}"
    return str(value)


def as_string(value: Any) -> str:
    """A string as it is, and anything else as JSON."""
    value = as_json(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def is_missing(value: Any) -> bool:
    """pandas has NaN for a number that is left out."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def with_whole_numbers(fields: Json) -> Json:
    """Gives 3 for 3.0, which pandas writes in a column of integers with gaps, and which the API refuses."""
    return {name: int(value) if _is_whole(value) else value for name, value in fields.items()}


def _is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) <= _MAX_EXACT_FLOAT
