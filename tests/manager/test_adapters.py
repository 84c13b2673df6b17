import json
import shutil
from contextlib import suppress

import pytest

import headrace
from tests.adapters import save_adapter
from tests.manager.changing import PACED, PROMPT, SAMPLED, check, kill_replica_of, replicas_of
from tests.serving import eventually
from tests.tiny_models import load_with_transformers


@pytest.fixture(autouse=True)
def unloading(client):
    yield
    for name in set(client.models()) - {"main", "other", "red"}:
        with suppress(headrace.NotFoundError):
            client.admin.unload_adapter(name)


def test_more_adapters_than_a_replica_holds_give_pefts_logprobs_side_by_side(client, files):
    for name in ("green", "blue"):
        client.admin.load_adapter(name, files.root / name)
    models = files.peft | {"main": load_with_transformers(files.first)}
    check(client.generate(PROMPT, model="green", **SAMPLED), models["green"])
    request = SAMPLED | {"min_token_interval_ms": 20}
    streams = [(name, client.stream(PROMPT, model=name, **request)) for name in list(models) * 4]
    for name, stream in streams:
        check(stream.result(), models[name])
    assert len({tuple(stream.result().token_ids) for _, stream in streams}) == 4
    assert {len(each["adapters"]) for each in replicas_of(client)} <= {1, 2}


def test_the_router_prefers_the_replica_that_holds_it(client, files, tmp_path):
    save_adapter(files.first, tmp_path, seed=9)
    client.admin.load_adapter("new", tmp_path)
    first = client.generate([1], model="new", max_tokens=1).replica
    eventually(lambda: any("new" in each["adapters"] for each in replicas_of(client)))
    assert {client.generate([token], model="new", max_tokens=1).replica for token in range(8)} == {first}


def test_the_cache_knows_an_adapter_by_its_content(client, files):
    def cached(name):
        result = client.generate(prompt, model=name, context_key="content", **SAMPLED)
        return result, result.usage.cached_tokens

    prompt = list(range(100, 150))
    client.admin.load_adapter("same", files.root / "red")
    assert [cached(name)[1] for name in ("main", "red")] == [0, 0]
    eventually(lambda: cached("same")[1] == 48)
    client.admin.load_adapter("same", files.root / "blue", replace=True)
    result, count = cached("same")
    check(result, files.peft["blue"], prompt)
    assert count == 0


def test_a_stream_ends_on_an_adapter_that_was_unloaded(client, files, http):
    client.admin.load_adapter("green", files.root / "green")
    card = {each["id"]: each for each in http.get("/v1/models").json()["data"]}["green"]
    assert card["parent"] == "main"
    next(stream := client.stream(PROMPT, model="green", **PACED | {"max_tokens": 10}))
    client.admin.unload_adapter("green")
    with pytest.raises(headrace.NotFoundError, match="'main', 'other' and 'red'"):
        client.generate(PROMPT, model="green")
    check(stream.result(), files.peft["green"])


def test_what_cannot_be_loaded_is_refused(client, files, admin, tmp_path):
    def refusal(path, name="bad", **fields):
        reply = admin.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)} | fields)
        assert reply.status_code in (400, 404), reply.text
        return reply.json()["error"]["message"]

    def changed(name):
        return shutil.copytree(files.root / "green", tmp_path / name)

    (changed("pickled") / "adapter_model.safetensors").rename(tmp_path / "pickled/adapter_model.bin")
    assert "safetensors" in refusal(tmp_path / "pickled")
    weights = changed("cut") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "adapter_model.safetensors" in refusal(tmp_path / "cut")
    config = changed("dora") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
    assert "use_dora" in refusal(tmp_path / "dora")
    save_adapter(files.first, tmp_path / "wide", r=9)
    assert "--max-lora-rank" in refusal(tmp_path / "wide")
    assert "missing" in refusal(tmp_path / "missing")
    assert all("already serves" in refusal(files.root / "green", name) for name in ("red", "main", "other"))
    assert "--enable-lora" in refusal(files.root / "green", model="other")
    assert "'main'" in refusal(files.root / "green", model="none")
    assert admin.post("/v1/unload_lora_adapter", json={"lora_name": "main"}).status_code == 404
    assert client.models() == ["main", "other", "red"]


def test_a_stream_fails_over_with_an_adapter_whose_folder_is_gone(client, files, tmp_path):
    peft = save_adapter(files.first, folder := tmp_path / "adapter", seed=7)
    client.admin.load_adapter("gone", folder)
    shutil.rmtree(folder)
    killed = kill_replica_of(client, stream := client.stream(PROMPT, model="gone", **PACED))
    check(result := stream.result(), peft)
    assert result.replica != killed
    assert result.token_ids[:12] == client.generate(PROMPT, model="gone", **SAMPLED).token_ids
