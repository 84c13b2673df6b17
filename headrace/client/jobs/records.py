"""The two forms of an output record. Each names its row and that row's digest, which a rerun checks."""

import json
import re
from typing import Any, NamedTuple

from headrace.client.jobs.rows import Json, Row
from headrace.client.jobs.values import as_json
from headrace.protocol.errors import HeadraceError
from headrace.protocol.events import Result

VERSION = 1
OPENINGS = (b'{"v": ', b'{"id": "batch_req_v')
_BATCH_ID = re.compile(r"batch_req_v([0-9]+)_([0-9]+)_([0-9a-f]{16})")


# What a job writes, in JSON Lines or as the columns of a table.
OUTPUT_FIELDS = frozenset(
    {"v", "row", "digest", "id", "error", "error_code", "text", "finish_reason", "seed", "choices"}
    | {"reasoning", "tool_calls", "prompt_logprobs", "tokens", "weight_version"}
    | {"usage", "prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens"}
)
OPENAI_OUTPUT_FIELDS = OUTPUT_FIELDS | {"custom_id", "response"}


class Mark(NamedTuple):
    """Which row a record answers."""

    version: int
    row: int
    digest: int
    has_failed: bool


def read_mark(line: bytes) -> Mark | None:
    """None for a line that is no record of a job."""
    try:
        return mark_of(json.loads(line))
    except (ValueError, RecursionError):
        return None


def mark_of(record: Any) -> Mark | None:
    try:
        if "v" not in record and (found := _BATCH_ID.fullmatch(record["id"])):
            version, row, digest = found.groups()
        else:
            version, row, digest = record["v"], record["row"], record["digest"]
        return Mark(int(version), int(row), int(digest, 16), record.get("error") is not None)
    except (ValueError, KeyError, TypeError, OverflowError):
        return None


def native(row: Row, outcome: list[Result] | HeadraceError) -> Json:
    head: Json = {"v": VERSION, "row": row.number, "digest": f"{row.digest:016x}", "id": row.id}
    head |= as_json(row.extras)
    if isinstance(outcome, HeadraceError):
        return head | {"error": _error(row, outcome)}
    choices = list(map(_choice, outcome))
    usage = {name: sum(each["usage"][name] for each in choices) for name in choices[0]["usage"]}
    return head | choices[0] | ({"usage": usage, "choices": choices} if len(choices) > 1 else {})


def openai_batch(row: Row, outcome: Json | HeadraceError) -> Json:
    id = f"batch_req_v{VERSION}_{row.number}_{row.digest:016x}"
    head: Json = {"id": id, "custom_id": row.id} | as_json(row.extras)
    if isinstance(outcome, HeadraceError):
        return head | {"response": None, "error": _error(row, outcome)}
    response = {"status_code": 200, "request_id": outcome.get("id", id), "body": outcome}
    return head | {"response": response, "error": None}


def usage_of(record: Json) -> dict[str, int]:
    """The token counts of a record in either form. A failed one has none."""
    if "v" in record:
        return dict(record.get("usage", {}))
    usage = record["response"]["body"].get("usage", {}) if record["response"] else {}
    counts = usage | (usage.get("prompt_tokens_details") or {})
    names = ("prompt_tokens", "completion_tokens", "cached_tokens")
    return {name: counts[name] for name in names if name in counts}


def _error(row: Row, error: HeadraceError) -> Json:
    return {"code": error.code, "message": f"{row.unit.title()} {row.line}: {error.message}"}


def _choice(result: Result) -> dict[str, Any]:
    choice = {name: getattr(result, name) for name in ("text", "finish_reason", "seed")}
    optional = {
        name: getattr(result, name)
        for name in ("reasoning", "tool_calls", "prompt_logprobs", "weight_version")
    }
    if result.tokens and result.tokens[0].keys() & {"logprob", "confidence", "time_ms"}:
        optional["tokens"] = result.tokens
    return (
        choice
        | {"usage": result.usage.to_dict()}
        | {name: value for name, value in optional.items() if value}
    )
