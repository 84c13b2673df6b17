"""Parquet, as a job's input and as its output. pyarrow is imported only when it is needed."""

import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import IO, Any

from headrace.client.jobs.csv_input import column_named
from headrace.client.jobs.rows import Entry, Json
from headrace.client.jobs.values import as_json, as_string, is_missing
from headrace.protocol.errors import InvalidRequestError

_READ_BATCH_ROWS = 256
_ROW_GROUP_ROWS, _ROW_GROUP_CHARACTERS = 16_384, 32 << 20
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def read_parquet(file: IO[bytes]) -> Iterator[Entry]:
    """The extras are the values as they were, so that a Parquet output can give them their types."""
    for number, stored in enumerate(read_rows(file), 1):
        row = {name: value for name, value in stored.items() if not _PANDAS_INDEX.fullmatch(name)}
        if number == 1 and not {"prompt", "messages", "body"} & {column_named(name) or name for name in row}:
            raise InvalidRequestError(f"It has no column named `prompt` or `messages`, only {list(row)}.")
        if all(map(is_missing, row.values())):  # an empty row of the sheet that it was made from
            continue
        fields = {name: _field_value(name, value) for name, value in row.items()}
        row.pop("custom_id" if "custom_id" in row else "id", None)
        yield Entry(number, fields, row)


def _field_value(name: str, value: Any) -> Any:
    if column_named(name) not in (None, "id"):
        if isinstance(value, bytes):  # text, from an old writer
            return value.decode(errors="surrogateescape")
        if isinstance(value, float | Decimal):
            return float(value)
    return as_json(_without_nulls(value))


def _without_nulls(value: Any) -> Any:
    """A struct has every key that any row has, with null in the other rows."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def read_rows(file: IO[bytes]) -> Iterator[Json]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
        names = table.schema_arrow.names
        if twice := [name for name in names if names.count(name) > 1]:
            raise InvalidRequestError(f"It has the column `{twice[0]}` twice.")
        for batch in table.iter_batches(_READ_BATCH_ROWS, use_threads=False):
            yield from batch.to_pylist(maps_as_pydicts="lossy")
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InvalidRequestError(f"It cannot be read as Parquet: {str(error).strip()}") from None


def column_types(file: IO[bytes]) -> Json:
    import pyarrow.parquet as pq

    return {field.name: field.type for field in pq.read_schema(file)}


def write_rows(file: IO[bytes], columns: list[str], rows: Callable[[], Iterable[Json]], types: Json) -> None:
    """A column without one of `types` takes that of its values. Nested or mixed ones are written as JSON."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = {name: type for name, type in types.items() if _can_write(name, type, rows())}
    kinds: dict[str, set[str]] = {name: set() for name in columns if name not in types}
    for row in rows():
        for name, seen in kinds.items():
            if row.get(name) is not None:
                seen.add(_kind(row[name]))
    inferred = {name: _common_type(seen) for name, seen in kinds.items()}
    as_strings = {name for name, type in inferred.items() if type == "string"}
    schema = pa.schema([(name, (types | inferred)[name]) for name in columns])

    with pq.ParquetWriter(file, schema) as writer:
        for group in _row_groups(rows()):
            for row in group:
                row |= {name: as_string(row[name]) for name in as_strings if row.get(name) is not None}
            writer.write_table(pa.Table.from_pylist(group, schema))


def _can_write(name: str, type: Any, rows: Iterable[Json]) -> bool:
    """pyarrow reads some types, such as tensors, into values that it cannot build them from."""
    import pyarrow as pa

    first = next((row[name] for row in rows if row.get(name) is not None), None)
    try:
        pa.array([first], type)
    except (pa.ArrowException, NotImplementedError):
        return False
    return True


def _kind(value: Any) -> str:
    if type(value) is int and -(2**63) <= value < 2**63:
        return "int" if abs(value) <= 2**53 else "long"  # which a float would round
    return {bool: "bool", float: "float"}.get(type(value), "other")


def _common_type(kinds: set[str]) -> str:
    if kinds == {"bool"}:
        return "bool"
    if kinds and kinds <= {"int", "long"}:
        return "int64"
    return "float64" if kinds and kinds <= {"int", "float"} else "string"


def _row_groups(rows: Iterable[Json]) -> Iterator[list[Json]]:
    group: list[Json] = []
    size = 0
    for row in rows:
        group.append(row)
        size += len(repr(row))
        if len(group) == _ROW_GROUP_ROWS or size > _ROW_GROUP_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group
