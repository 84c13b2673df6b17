import json

import pytest

from headrace import InvalidRequestError
from tests.client.jobs.answering import run


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "prompt,max_tokens,seed\na,3.0,\n"),
        ("a.csv", "prompt;max_tokens\na;3,0\n"),
        ("a.jsonl", '{"prompt": "a", "max_tokens": 3.0, "seed": NaN}'),
        ("a.json", '[{"prompt": "a", "maxTokens": "3"}]'),
        ("a.jsonl", '{"body": {"prompt": "a", "max_tokens": 3e0}}'),
    ],
)
def test_a_whole_number_is_an_integer_however_it_is_written(read, name, content):
    (row,) = read(name, content)
    assert json.dumps(row.fields.get("body", row.fields)) == '{"prompt": "a", "max_tokens": 3}'


def test_a_number_that_is_not_surely_whole_is_left_for_the_cluster_to_refuse(read):
    (row,) = read("a.jsonl", '{"prompt": "a", "max_tokens": 3.5, "seed": 1e18, "top_k": "1.000"}')
    assert list(map(type, row.fields.values())) == [str, float, float, str]


def test_extra_keys_reach_the_output_and_give_way_to_its_fields(tmp_path):
    extras = {"topic": {"a": [1]}, "metadata": {}, "response": "r", "gap": None, "input_text": "mine"}
    colliding = {"text": "t", "Error": "e", "id": 5, "v": 9, "usage": "u"}
    row = {"custom_id": "q", "prompt": "a", "score": float("nan")} | extras | colliding
    (input := tmp_path / "in.jsonl").write_text(jsonl(row, row | {"custom_id": "r"}))
    run(input, out := tmp_path / "out.jsonl", failing=[1])
    failed, answered = map(json.loads, out.read_text().splitlines())
    renamed = {"input_input_text": "t", "input_Error": "e", "input_id": 5, "input_v": 9, "input_usage": "u"}
    for record in (failed, answered):
        assert record.items() >= (extras | renamed | {"score": None}).items()
    assert (answered["id"], answered["text"], run(input, out)) == ("q", "a", 1)


def test_every_other_column_of_a_csv_is_an_extra(read, caplog):
    (row,) = read("a.csv", b",Prompt,Note,Note,,custom_id\n0,a,007,caf\xe9,,x\n")
    assert row.extras == {"column_1": "0", "Note": "007", "Note_2": "caf\udce9", "custom_id": "x"}
    assert row.fault == "" and "Line 2 is not UTF-8" in caplog.text


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("max_token", "max_tokens"),
        ("max_tokems", "max_tokens"),
        ("max_new_tokens", "max_tokens"),
        ("temprature", "temperature"),
        ("sede", "seed"),
        ("stops", "stop"),
        ("minTokens", "min_tokens"),
    ],
)
def test_a_misspelt_field_is_named(read, caplog, key, meant):
    content = jsonl({"prompt": "a", key: 1}, {"prompt": "b", key: None})
    first, second = read("a.jsonl", content)
    assert f"Did you mean `{meant}`?" in first.fault and not second.fault
    caplog.clear()
    (row,) = read("a.csv", f"prompt,{key}\na,1\n")
    assert not row.fault and f"Did you mean `{meant}`?" in caplog.text
    caplog.clear()
    first, _ = read("a.jsonl", content, keep=[key])
    assert (first.fault, first.extras, caplog.text) == ("", {key: 1}, "")


def test_the_usual_columns_of_a_data_set_are_not_taken_for_fields(read, caplog):
    names = (
        "prompt_id user_id model_name topic label answer context source category speed mode step spec post "
        "question split language num_tokens n_tokens completion_tokens documents request_id timestamp name"
    )
    extras = dict.fromkeys(names.split(), 1)
    (row,) = read("a.jsonl", jsonl({"prompt": "a"} | extras))
    assert (row.fields, row.fault, len(row.extras), caplog.text) == ({"prompt": "a"}, "", len(extras), "")


def test_a_field_that_is_not_sent_is_mentioned(read, caplog):
    (row,) = read("a.csv", "prompt,model\na,Volvo\n")
    assert row.extras == {"model": "Volvo"} and "`model` is not sent" in caplog.text
    (row,) = read("a.jsonl", jsonl({"body": {"prompt": "a"}, "max_tokens": 3}))
    assert not row.fault and "`max_tokens` is not sent, since it is outside `body`" in caplog.text


def test_a_kept_key_is_sent_only_if_it_is_the_prompt(read):
    content = jsonl({"prompt": "a", "model": "Volvo", "best_of": 2})
    (row,) = read("a.jsonl", content, keep=["model", "prompt"])
    assert (row.fields, row.extras) == ({"prompt": "a", "best_of": 2}, {"prompt": "a", "model": "Volvo"})
    (row,) = read("a.jsonl", jsonl({"prompt": "a", "messages": []}), keep=["messages"])
    assert (row.fields, row.extras) == ({"prompt": "a"}, {"messages": []})
    with pytest.raises(InvalidRequestError, match="No row has `modle`"):
        read("a.jsonl", content, keep=["modle"])
