import io
import json
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace import InvalidRequestError
from tests.client.jobs.answering import run
from tests.serving import user


def parquet(columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("name", ["a.parquet", "piped"])
def test_a_data_frame_with_gaps(read, caplog, name):
    frame = pd.DataFrame({"ID": [7, 9], "Prompt": ["a", "b"], "Max Tokens": [3, None]}, index=[5, 2])
    rows = read(name, frame.astype({"Prompt": "category"}).to_parquet())
    assert json.dumps([[row.id, row.fields, row.extras] for row in rows]) == json.dumps(
        [[7, {"prompt": "a", "max_tokens": 3}, {}], [9, {"prompt": "b"}, {}]]
    )
    assert caplog.text == ""


def test_nested_fields_lose_the_nulls_that_other_rows_gave_them(read):
    schemas = [{"properties": {"a": {"type": "string"}}}, {"properties": {"b": {"type": "null"}}}]
    messages = [user("a"), [{"role": "user", "content": "b", "name": "Ann"}]]
    bias = pa.array([[(5, 1.5)], None], pa.map_(pa.int32(), pa.float64()))
    rows = read("a.parquet", parquet({"messages": messages, "json_schema": schemas, "logit_bias": bias}))
    assert [(row.id, row.fields) for row in rows] == [
        (1, {"messages": messages[0], "json_schema": schemas[0], "logit_bias": {"5": 1.5}}),
        (2, {"messages": messages[1], "json_schema": schemas[1]}),
    ]


def test_an_empty_row_is_skipped_and_infinity_is_no_gap(read):
    first, last = read("a.parquet", parquet({"prompt": ["a", None, "c"], "top_p": [1, None, float("inf")]}))
    assert (first.fault, last.id, last.fault) == ("", 3, "Its `top_p` is infinite.")


def test_text_that_is_stored_as_bytes(read):
    good, bad = read("a.parquet", parquet({"prompt": ["밤".encode(), b"caf\xe9"]}))
    assert (good.fields, bad.fault) == ({"prompt": "밤"}, "It is not UTF-8.")


def test_extra_columns_keep_their_types_through_a_rerun(tmp_path):
    extras = {
        "at": pa.array([datetime(2026, 3, 1, 12, tzinfo=UTC), None], pa.timestamp("ns", "Europe/Oslo")),
        "day": [date(2026, 3, 1), None],
        "took": [timedelta(seconds=90), None],
        "price": [Decimal("1.50"), None],
        "blob": [b"\xff\0", None],
        "key": pa.array([uuid.UUID(int=1).bytes, None], pa.uuid()),
        "small": pa.array([1, None], pa.uint8()),
        "kind": pa.array(["x", None]).dictionary_encode(),
        "tags": [[{"a": 1, "b": None}], None],
        "scores": pa.array([[(1, 0.5)], None], pa.map_(pa.int8(), pa.float32())),
    }
    (input := tmp_path / "in.parquet").write_bytes(parquet({"prompt": ["a", "b"], "text": [1, 2]} | extras))
    run(input, out := tmp_path / "out.parquet", failing=[1])
    assert run(input, out) == 1
    written = pq.read_table(out)
    assert written.select(list(extras)).equals(pq.read_table(input, columns=list(extras)))
    assert written.select(["text", "input_text"]).to_pydict() == {"text": ["a", "b"], "input_text": [1, 2]}

    run(input, out := tmp_path / "out.jsonl", only=[0])
    expected = {"at": "2026-03-01T13:00:00+01:00", "day": "2026-03-01", "price": "1.50", "blob": "/wA="}
    assert json.loads(out.read_text()).items() >= expected.items()


def test_a_column_from_json_has_the_type_of_its_values_or_is_text(tmp_path):
    columns = {
        "count": [1, None],
        "score": [1, 0.5],
        "flag": [True, False],
        "id": ["a", 2],
        "huge": [2**70, 1],
        "inexact": [2**60, 0.5],
        "nested": [{"a": [1]}, []],
    }
    rows = [{"prompt": "a"} | {name: values[i] for name, values in columns.items()} for i in range(2)]
    (input := tmp_path / "in.json").write_text(json.dumps(rows))
    run(input, out := tmp_path / "out.parquet")
    assert pq.read_table(out, columns=list(columns)).to_pydict() == columns | {
        "id": ["a", "2"],
        "huge": [str(2**70), "1"],
        "inexact": [str(2**60), "0.5"],
        "nested": ['{"a": [1]}', "[]"],
    }


def test_files_that_are_refused(read):
    with pa.ipc.new_file(feather := io.BytesIO(), pa.schema([("prompt", "string")])):
        pass
    for name, content, cause in [
        ("a.parquet", parquet({"question": ["a"]}), "no column named `prompt` .*question"),
        ("a.parquet", parquet({"prompt": ["a"]})[:-20], "cannot be read as Parquet"),
        ("a.feather", feather.getvalue(), "Arrow .* Convert it"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            read(name, content)


def test_a_column_that_pyarrow_cannot_build_again_is_written_as_json(tmp_path):
    vectors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[1, 2], [3, 4]]))
    owners = pa.StructArray.from_arrays([pa.array([uuid.UUID(int=1).bytes] * 2, pa.uuid())], ["key"])
    (tmp_path / "in.parquet").write_bytes(parquet({"prompt": ["a", "b"], "vector": vectors, "owner": owners}))
    run(tmp_path / "in.parquet", tmp_path / "out.parquet")
    first, _ = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert first["vector"] in ([1, 2], "[1, 2]") and json.loads(first["owner"]) == {
        "key": str(uuid.UUID(int=1))
    }
