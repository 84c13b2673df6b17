"""The two forms of an output record. Each names its row and that row's digest, which a rerun checks."""

import json
import re
from typing import Any, NamedTuple

from headrace.client.jobs.formats import Json
from headrace.client.jobs.rows import Row
from headrace.protocol.errors import HeadraceError
from headrace.protocol.events import Result

VERSION = 1
OPENINGS = (b'{"v": ', b'{"id": "batch_req_v')
_BATCH_ID = re.compile(r"batch_req_v([0-9]+)_([0-9]+)_([0-9a-f]{16})")


class Mark(NamedTuple):
    version: int
    row: int
    digest: int
    has_failed: bool


def read_mark(line: bytes) -> Mark | None:
    """None for a line that is no record of a job."""
    try:
        record = json.loads(line)
        if "custom_id" in record and (found := _BATCH_ID.fullmatch(record["id"])):
            version, row, digest = found.groups()
        else:
            version, row, digest = record["v"], record["row"], record["digest"]
        return Mark(int(version), int(row), int(digest, 16), record.get("error") is not None)
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
        return None


def native(row: Row, outcome: list[Result] | HeadraceError) -> Json:
    head: Json = {"v": VERSION, "row": row.number, "digest": f"{row.digest:016x}", "id": row.id}
    if isinstance(outcome, HeadraceError):
        return head | {"error": _error(row, outcome)}
    choices = list(map(_choice, outcome))
    usage = {name: sum(each["usage"][name] for each in choices) for name in choices[0]["usage"]}
    return head | choices[0] | ({"usage": usage, "choices": choices} if len(choices) > 1 else {})


def openai_batch(row: Row, outcome: Json | HeadraceError) -> Json:
    id = f"batch_req_v{VERSION}_{row.number}_{row.digest:016x}"
    head: Json = {"id": id, "custom_id": row.id}
    if isinstance(outcome, HeadraceError):
        return head | {"response": None, "error": _error(row, outcome)}
    response = {"status_code": 200, "request_id": outcome.get("id", id), "body": outcome}
    return head | {"response": response, "error": None}


def _error(row: Row, error: HeadraceError) -> Json:
    return {"code": error.code, "message": f"Line {row.line}: {error.message}"}


def _choice(result: Result) -> dict[str, Any]:
    choice = {name: getattr(result, name) for name in ("text", "finish_reason", "seed")}
    extras = {
        name: getattr(result, name)
        for name in ("reasoning", "tool_calls", "prompt_logprobs", "weight_version")
    }
    if result.tokens and result.tokens[0].keys() & {"logprob", "confidence", "time_ms"}:
        extras["tokens"] = result.tokens
    return (
        choice | {"usage": result.usage.to_dict()} | {name: value for name, value in extras.items() if value}
    )
