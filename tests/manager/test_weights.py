import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import redis
import torch
from safetensors.torch import load_file

import headrace
from tests.manager.changing import (
    ENDLESS,
    PACED,
    PROMPT,
    SAMPLED,
    await_replicas,
    check,
    kill_replica_of,
    process_of,
    replicas_of,
    save_model,
    traffic,
)
from tests.serving import eventually
from tests.tiny_models import load_with_transformers


@pytest.fixture(scope="module")
def first(files):
    return load_with_transformers(files.first)


@pytest.fixture(scope="module")
def second(files):
    return load_with_transformers(files.second)


@pytest.fixture(autouse=True)
def restoring(client, files):
    client.admin.update_weights(files.first, version="first")
    yield
    client.admin.wake_up()
    client.admin.update_weights(files.first, version="first")


def on_each_replica(client):
    results = {}
    while len(results) < len(replicas_of(client)):
        streams = [client.stream(PROMPT[:9], **SAMPLED | {"min_token_interval_ms": 20}) for _ in range(8)]
        results |= {each.result().replica: each.result() for each in streams}
    return results.values()


def test_no_request_fails_and_each_has_the_weights_that_it_reports(client, files, first, second, admin, http):
    next(running := client.stream(PROMPT, **PACED))
    with traffic(client) as results:
        reply = admin.post(
            "/update_weights_from_disk", json={"model": "main", "model_path": str(files.second)}
        )
        version = reply.json()["weight_version"]
        eventually(lambda: results[-1].weight_version == version)
    for result in (*results, running.result()):
        check(result, {"first": first, version: second}[result.weight_version])
    assert running.result().weight_version == results[0].weight_version == "first"
    assert next(each for each in results if each.weight_version == version).usage.cached_tokens == 0
    reply = http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1})
    assert reply.headers["x-headrace-weight-version"] == reply.json()["metadata"]["weight_version"] == version
    assert f'version="{version}"' in http.get("/metrics").text


def test_tensors_reach_a_replica_that_starts_later_and_an_old_stream_fails_over(client, first, second):
    running = client.stream(PROMPT, **PACED)
    assert client.admin.update_weights(second.state_dict(), version=7) == "7"
    killed = kill_replica_of(client, running)
    check(running.result(), first)
    assert running.result().replica != killed and running.result().weight_version == "first"
    eventually(lambda: killed not in [each["id"] for each in replicas_of(client)])
    await_replicas(client, 2)
    for result in on_each_replica(client):
        check(result, second, PROMPT[:9])
    assert {each["weight_version"] for each in replicas_of(client)} == {"7"}


def test_a_bad_checkpoint_is_refused_and_the_old_weights_go_on(client, files, first, tmp_path):
    def refusal(weights):
        with pytest.raises(headrace.InvalidRequestError) as caught:
            client.admin.update_weights(weights)
        return caught.value.message

    tensors = load_file(files.second / "model.safetensors")
    cut = shutil.copytree(files.second, tmp_path / "cut") / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-9])
    (shutil.copytree(files.second, tmp_path / "pickled") / "model.safetensors").unlink()
    torch.save(tensors, tmp_path / "pickled/pytorch_model.bin")
    with traffic(client) as results:
        assert "model.safetensors" in refusal(cut.parent)
        assert "safetensors" in refusal(tmp_path / "pickled")
        assert "~nobodyxx" in refusal("~nobodyxx/a") and "nowhere" in refusal(tmp_path / "nowhere")
        assert "intermediate_size" in refusal(save_model(tmp_path / "wider", intermediate_size=192))
        assert "lm_head" in refusal({name: each for name, each in tensors.items() if "lm_head" not in name})
        assert "model.norm" in refusal(tensors | {"model.norm.weight": torch.ones(3)})
        assert "NaN" in refusal(tensors | {"model.norm.weight": torch.full((64,), torch.nan)})
        assert "torch tensors" in refusal({"a": 1}) and "no tensors" in refusal({})
    for result in (results[-1], client.generate(PROMPT, **SAMPLED)):
        check(result, first)
        assert result.weight_version == "first"


@pytest.mark.parametrize("level", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_sleep_lets_streams_end_and_wakes_with_the_weights_pushed_meanwhile(
    client, files, first, second, admin, http, level
):
    next(running := client.stream(PROMPT, **PACED | {"max_tokens": 10}))
    assert admin.post(f"/sleep?level={level}").status_code == 200
    check(running.result(), first)
    assert admin.get("/is_sleeping").json() == {"is_sleeping": True}
    reply = http.post("/v1/completions", json={"prompt": "a", "model": "red"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "model_asleep")
    eventually(lambda: [each["state"] for each in replicas_of(client)] == ["asleep"] * 2)
    client.admin.wake_up()
    check(client.generate(PROMPT, model="red", **SAMPLED), files.peft["red"])

    next(running := client.stream(PROMPT, **PACED))
    client.admin.sleep(level=level, abort=True)
    assert running.result().finish_reason == "cancelled"
    client.admin.update_weights(second.state_dict())
    client.admin.wake_up()
    check(client.generate(PROMPT, **SAMPLED), second)


def test_a_sleep_that_waits_is_undone_by_waking_and_hurried_by_abort(client):
    def fall_asleep():
        waiting = pool.submit(client.admin.sleep)
        eventually(lambda: client.cluster()["models"][0]["state"] == "falling_asleep")
        return waiting

    next(running := client.stream(PROMPT, **ENDLESS))
    with ThreadPoolExecutor() as pool:
        waiting = fall_asleep()
        client.admin.wake_up()
        assert waiting.exception().code == "woken" and client.generate(PROMPT, **SAMPLED).tokens
        waiting = fall_asleep()
        client.admin.sleep(abort=True)
        waiting.result()
    assert running.result().finish_reason == "cancelled"


@pytest.mark.slow
def test_sleep_waits_for_every_part_of_a_long_request_for_embeddings(client):
    with ThreadPoolExecutor() as pool:
        vectors = pool.submit(client.embed, [[1, 2, token % 200] for token in range(2000)])
        eventually(lambda: client.cluster()["router"]["open"])
        client.admin.sleep()
    assert len(vectors.result()) == 2000


@pytest.mark.slow
def test_waking_is_not_blamed_for_a_refused_update_and_waits_for_a_replica(client, first):
    with ThreadPoolExecutor() as pool:
        for _ in range(5):
            client.admin.sleep()
            refused = pool.submit(client.admin.update_weights, {"a": torch.ones(1)})
            client.models()
            client.admin.wake_up()
            assert isinstance(refused.exception(), headrace.InvalidRequestError)
    client.admin.sleep()
    for each in replicas_of(client):
        psutil.Process(each["pid"]).kill()
    client.admin.wake_up()
    check(client.generate(PROMPT, **SAMPLED), first)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["manager", "router", "gateway"])
def test_the_changes_outlive_a_part(changing, client, files, second, part):
    def update():
        try:
            return client.admin.update_weights(files.second, version="again")
        except headrace.UnavailableError:
            return None

    client.admin.update_weights(files.second, version="second")
    process_of(changing, part).kill()
    result = client.generate(PROMPT, **SAMPLED)
    check(result, second)
    assert result.weight_version == "second" and "red" in client.models()
    assert eventually(update, 120) == "again"


@pytest.mark.slow
def test_the_changes_outlive_the_loss_of_redis_data(changing, client, files, second):
    client.admin.update_weights(files.second, version="second")
    client.models()  # by which the gateway has seen it
    with redis.Redis(unix_socket_path=str(changing.redis_socket)) as connection:
        connection.flushall()
        check(result := client.generate(PROMPT, **SAMPLED), second)
        assert result.weight_version == "second"
        eventually(lambda: connection.keys("*:registry"))
