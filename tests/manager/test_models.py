import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace
from tests.cli.running import run
from tests.manager.changing import (
    API_KEY,
    ENDLESS,
    PACED,
    PROMPT,
    SAMPLED,
    check,
    process_of,
    replicas_of,
    traffic,
)
from tests.serving import eventually, user
from tests.tiny_models import load_with_transformers


def test_every_route_refuses_an_unknown_name_with_the_known_ones(http):
    requests = {
        "/v1/completions": {"prompt": "a"},
        "/v1/chat/completions": {"messages": user("a")},
        "/v1/messages": {"messages": user("a"), "max_tokens": 1},
        "/v1/responses": {"input": "a"},
        "/v1/streams": {"prompt": "a"},
        "/v1/embeddings": {"input": "a"},
        "/tokenize": {"prompt": "a"},
    }
    for route, request in requests.items():
        reply = http.post(route, json=request | {"model": "<none>"})
        assert reply.status_code == 404 and "'main', 'other' and 'red'" in reply.json()["error"]["message"], (
            route
        )


def test_a_model_starts_for_its_first_request_and_scales_to_zero(client, files, http, tmp_path):
    assert not replicas_of(client, "other")
    with traffic(client):
        check(client.generate(PROMPT, model="other", **SAMPLED), load_with_transformers(files.other))
    cards = http.get("/v1/models").json()["data"]
    assert [(each["id"], each["max_model_len"]) for each in cards] == [
        ("main", 512),
        ("other", 256),
        ("red", 512),
    ]
    assert http.post("/v1/completions", json={"model": "other", "prompt": [1] * 300}).status_code == 400
    assert http.post("/v1/completions", json={"model": "other", "prompt": "a"}).json()["model"] == "other"
    assert 'headrace:model_replicas{model_name="other"} 1' in http.get("/metrics").text

    rows = [{"prompt": PROMPT, "model": name, "seed": 1} for name in ("main", "other", "red")]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with headrace.Job(tmp_path / "in.jsonl", tmp_path / "out.jsonl") as job:
        job.run(client, SAMPLED)
    records = sorted(
        map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()), key=lambda row: row["row"]
    )
    assert [each["text"] for each in records] == [client.generate(**SAMPLED | row).text for row in rows]

    shown = run("status", "--url", client.address, "--api-key", API_KEY).stdout
    assert all(name in shown for name in ("main", "other", "red")), shown
    eventually(lambda: not replicas_of(client, "other"), 120)


def test_a_model_is_added_and_removed_while_the_others_serve(client, files):
    name, pids = "team/third.v2", {each["pid"] for each in replicas_of(client)}
    second = load_with_transformers(files.second)
    with traffic(client, model="red"):
        client.admin.add_model(files.second, served_model_name=name, dtype="auto", max_num_seqs=1)
        running, waiting = (client.stream(PROMPT, model=name, **PACED | {"max_tokens": 15}) for _ in range(2))
        models = {each["name"]: each for each in client.cluster()["models"]}
        assert (models[name]["places"], models["main"]["places"]) == (1, 128)
        client.admin.remove_model(name)
    for stream in (running, waiting):
        check(stream.result(), second)
    assert client.models() == ["main", "other", "red"] and not replicas_of(client, name)
    assert {each["pid"] for each in replicas_of(client)} == pids


@pytest.mark.slow
def test_a_name_is_used_again_for_other_files(client, files):
    for folder in (files.second, files.other):
        adapters = {"lora_modules": {"own": files.root / "blue"}} if folder == files.second else {}
        client.admin.add_model(folder, served_model_name="third", **adapters)
        check(client.generate(PROMPT, model="third", **SAMPLED), load_with_transformers(folder))
        assert ("own" in client.models()) == bool(adapters)
        if adapters:
            client.admin.update_weights(files.first, model="third")
            check(client.generate(PROMPT, model="own", **SAMPLED), files.peft["blue"])
        client.admin.remove_model("third")


@pytest.mark.slow
def test_a_model_whose_replica_cannot_start_leaves_nothing(client, files):
    with pytest.raises(headrace.InvalidRequestError, match="max-model-len"):
        client.admin.add_model(files.second, served_model_name="third", max_model_len=4096)
    assert [each["name"] for each in client.cluster()["models"]] == ["main", "other"]

    client.admin.add_model(
        files.second, served_model_name="third", max_model_len=4096, replicas=0, max_replicas=1
    )
    with pytest.raises(headrace.UnavailableError, match="max-model-len"):
        client.generate(PROMPT, model="third")
    client.admin.remove_model("third")


@pytest.mark.slow
def test_a_removal_that_waits_is_hurried_by_abort(client, files):
    client.admin.add_model(files.second, served_model_name="third")
    next(running := client.stream(PROMPT, model="third", **ENDLESS))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.admin.remove_model, "third")
        eventually(lambda: "third" not in client.models())
        client.admin.remove_model("third", abort=True)
        waiting.result()
    assert running.result().finish_reason == "cancelled"


@pytest.mark.slow
def test_a_model_that_scales_to_zero_keeps_a_replica_in_its_sleep_and_says_if_its_weights_are_lost(
    changing, client, files
):
    client.generate(PROMPT, model="other", max_tokens=1)
    client.admin.sleep(model="other")
    time.sleep(8)  # four times its delay
    client.admin.update_weights(load_with_transformers(files.other).state_dict(), model="other")
    client.admin.wake_up(model="other")
    process_of(changing, "manager").kill()
    eventually(lambda: not replicas_of(client, "other"), 120)
    with pytest.raises(headrace.StreamError, match="Update them again"):
        client.generate(PROMPT, model="other")
    client.admin.update_weights(files.other, model="other")
    check(client.generate(PROMPT, model="other", **SAMPLED), load_with_transformers(files.other))


def test_what_cannot_be_added_or_removed_is_refused(client, files, tmp_path):
    for settings, cause in [
        ({"served_model_name": "red"}, "already serves"),
        ({"threads": 1, "port": 1}, "`port` is not a setting of one model"),
        ({"replicas": -1}, "replicas"),
        ({"trust_remote_code": True}, "trust_remote_code"),
    ]:
        with pytest.raises(headrace.InvalidRequestError, match=cause):
            client.admin.add_model(files.second, **settings)
    with pytest.raises(headrace.InvalidRequestError, match=r"config\.json"):
        client.admin.add_model(tmp_path)
    with pytest.raises(headrace.InvalidRequestError, match="main model"):
        client.admin.remove_model("main")
    with pytest.raises(headrace.NotFoundError):
        client.admin.remove_model("red")
    assert client.models() == ["main", "other", "red"]
