import json
import os
import signal
import subprocess

import pandas as pd
import pytest

from headrace import Job
from tests.cli.running import HEADRACE, on_a_terminal, run
from tests.serving import MODEL, eventually, is_idle, user


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(out, key="id"):
    records = [json.loads(line) for line in out.read_text().splitlines()]
    assert len({record[key] for record in records}) == len(records)
    return {record[key]: record for record in records}


def test_one_bad_row(cluster, out):
    rows = jsonl(
        {"id": "a", "prompt": "The sea"}, {"prompt": "word " * 2000}, {"messages": user("Hi"), "n": 2}
    )
    done = run("fanout", "-", "-o", out, "--url", cluster.url, "--max-tokens", 4, "--seed", 10, input=rows)
    assert (done.returncode, done.stderr.count("\n")) == (
        3,
        1,
    ) and "2 answered, 0 kept, 1 failed" in done.stderr
    records, expected = read(out), cluster.client.generate("The sea", seed=10, max_tokens=4)
    assert [records["a"][name] for name in ("text", "finish_reason", "seed")] == [expected.text, "length", 10]
    assert records["a"]["usage"]["completion_tokens"] == 4
    assert records[2]["error"]["message"].startswith("Line 2: This model's maximum context length")
    assert [choice["seed"] for choice in records[3]["choices"]] == [12, 13]


def test_openais_batch_format(cluster, out):
    def row(custom_id, url, **body):
        return {
            "custom_id": custom_id,
            "method": "POST",
            "url": f"/v1/{url}",
            "body": {"model": MODEL, **body},
        }

    rows = jsonl(
        row("chat", "chat/completions", messages=user("Hi"), max_tokens=3, temperature=0),
        row("text", "completions", prompt="Hi", max_tokens=2, stream=True, logprobs=1),
        row("vector", "embeddings", input="Hi", dimensions=4),
        row("elsewhere", "streams", prompt="Hi"),
    )
    assert run("fanout", "-", "-o", out, "--url", cluster.url, input="{oops\n" + rows).returncode == 3
    records = read(out, "custom_id")
    assert all(record.keys() == {"id", "custom_id", "response", "error"} for record in records.values())
    assert {name for name, record in records.items() if record["error"]} == {1, "elsewhere"}
    chat, text, vector = (records[name]["response"]["body"] for name in ("chat", "text", "vector"))
    expected = cluster.client.chat("Hi", max_tokens=3, temperature=0).text
    assert chat["choices"][0]["message"]["content"] == expected
    assert len(text["choices"][0]["logprobs"]["tokens"]) == 2 and len(vector["data"][0]["embedding"]) == 4


def test_a_job_that_is_killed_goes_on_where_it_was(cluster, out, tmp_path):
    (input := tmp_path / "in.csv").write_text("Prompt\n" + "".join(f"Count to {i}\n" for i in range(24)))
    arguments = ["fanout", input, "-o", out, "--url", cluster.url, "--max-tokens", 3, "--chat"]
    with subprocess.Popen([*HEADRACE, *map(str, arguments), "--concurrency", "2"]) as job:
        eventually(lambda: out.exists() and out.read_bytes().count(b"\n") >= 2)
        job.kill()
    before = out.read_text()
    out.write_text(before + before[:30])
    screen = on_a_terminal(*arguments)
    assert f"{before.count(chr(10))} kept" in screen and "24/24" in screen and "% cached" in screen
    assert out.read_text().startswith(before) and sorted(read(out)) == list(range(2, 26))
    assert run(*arguments[:4], "--url", "http://unused.invalid").returncode == 0


def test_parquet_in_and_csv_out(cluster, tmp_path):
    frame = pd.DataFrame({"prompt": ["The sea", "The sky"], "max_tokens": [3, None], "text": ["a", "b"]})
    frame.to_parquet(input := tmp_path / "in.parquet")
    with Job(input, out := tmp_path / "out.csv", keep=["prompt"]) as job:
        job.run(cluster.client, {"max_tokens": 2.0, "temperature": 0})
        table = pd.read_csv(out)
    assert table[["prompt", "input_text", "completion_tokens"]].values.tolist() == [
        ["The sea", "a", 3],
        ["The sky", "b", 2],
    ]
    assert table.text[0] == cluster.client.generate("The sea", max_tokens=3, temperature=0).text


def test_openais_batch_format_as_a_table(cluster, tmp_path):
    calls = {
        "chat/completions": {"messages": user("Hi"), "max_tokens": 2.0, "temperature": 0},
        "embeddings": {"input": "Hi", "dimensions": 4},
        "streams": {},
    }
    rows = [{"custom_id": url, "url": f"/v1/{url}", "body": body, "v": 5} for url, body in calls.items()]
    (input := tmp_path / "in.json").write_text(json.dumps(rows))
    for kept in (0, 2):
        with Job(input, out := tmp_path / "out.parquet") as job:
            assert job.run(cluster.client).kept == kept
        table = pd.read_parquet(out)
        assert (list(table.custom_id), list(table.input_v)) == (list(calls), [5] * 3)
        assert table.text[0] == cluster.client.chat("Hi", max_tokens=2, temperature=0).text
        assert len(json.loads(table.response[1])["body"]["data"][0]["embedding"]) == 4
        assert table.error[2].startswith("Row 3: Its `url`") and table.completion_tokens[0] == 2


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize(("name", "load"), [("out.csv", pd.read_csv), ("out.parquet", pd.read_parquet)])
def test_a_job_that_writes_a_table_goes_on_after_a_signal(cluster, tmp_path, name, load, stop):
    (input := tmp_path / "in.txt").write_text("".join(f"Count to {i}\n" for i in range(40)))
    out, journal = tmp_path / name, tmp_path / f"{name}.partial.jsonl"
    arguments = ["fanout", input, "-o", out, "--url", cluster.url, "--max-tokens", 4]
    with subprocess.Popen([*HEADRACE, *map(str, arguments), "--concurrency", "1"]) as job:
        eventually(lambda: journal.exists() and journal.read_bytes().count(b"\n") >= 2)
        job.send_signal(stop)
    before = pd.read_json(journal, lines=True) if stop == signal.SIGKILL else load(out)
    assert 2 <= len(before) < 40 and f"{len(before)} kept" in run(*arguments).stderr
    after = load(out)
    assert list(after.id) == list(range(1, 41)) and list(after.seed[before.row]) == list(before.seed)
    assert set(tmp_path.iterdir()) == {input, out}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_the_first_releases_json_lines_go_on_under_any_name(cluster, released, tmp_path, name):
    (input := tmp_path / "in.csv").write_text("prompt,max_tokens,model\nOne,2,Volvo\nTwo,3.0,Saab\n")
    arguments = ["fanout", input, "-o", out := tmp_path / name, "--url", cluster.url]
    old = run(*arguments, cwd=released, env=os.environ | {"PYTHONPATH": str(released)})
    assert "1 answered, 0 kept, 1 failed" in old.stderr
    before = read(out)
    new = run(*arguments, "--keep", "model")
    assert "holds JSON Lines" in new.stderr and "1 answered, 1 kept, 0 failed" in new.stderr
    assert read(out)[2] == before[2] and read(out)[3]["model"] == "Saab"


def test_ctrl_c_is_quiet_and_cancels_the_rows(cluster, out, tmp_path):
    (input := tmp_path / "in.jsonl").write_text(jsonl(*[{"prompt": "Hi", "ignore_eos": True}] * 3))
    command = [*HEADRACE, "fanout", input, "-o", out, "--url", cluster.url]
    eventually(lambda: is_idle(cluster.client))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        eventually(lambda: cluster.client.cluster()["router"]["open"] == 3)
        job.send_signal(signal.SIGINT)
        assert "Traceback" not in job.stderr.read() and job.wait() != 0
    eventually(lambda: is_idle(cluster.client), timeout=5)
    assert out.read_text() == ""


def test_a_bad_default_is_one_line_and_no_row(cluster, out):
    done = run("fanout", "-", "-o", out, "--url", cluster.url, "--fields", '{"top_q": 1}', input="Hi\n")
    assert (done.returncode, done.stderr, out.read_text()) == (
        1,
        "headrace: `top_q` is unknown or not supported.\n",
        "",
    )


def test_two_rows_with_one_id_stop_the_job_before_any_work(cluster, out):
    row = {"custom_id": "quay-1", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hi"}}
    done = run("fanout", "-", "-o", out, "--url", cluster.url, input=jsonl(row, row))
    assert (done.returncode, out.exists()) == (1, False) and "Lines 1 and 2" in done.stderr
