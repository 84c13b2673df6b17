import time

import httpx
import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from benchmarks.like_kuberay import MANIFEST, like_kuberay
from benchmarks.toy_model import save_toy_model
from headrace.deploy.application import app
from headrace.protocol.errors import StartupError
from headrace.settings import load_settings
from tests.manual import ROOT
from tests.serving import eventually

CONFIGS = {
    "serve.yaml": (ROOT / "deploy/serve.yaml").read_text(),
    "base": yaml.safe_load(MANIFEST.read_text())["spec"]["serveConfigV2"],
    **{
        patch.stem: yaml.safe_load(patch.read_text())[0]["value"]
        for patch in sorted(ROOT.glob("k8s/overlays/*/*.yaml"))
        if patch.stem == patch.parent.name
    },
}


@pytest.mark.parametrize("name", CONFIGS)
def test_serve_and_headrace_accept_the_config(name):
    (application,) = ServeDeploySchema.model_validate(yaml.safe_load(CONFIGS[name])).applications
    assert application.name == f"headrace-{load_settings(**application.args).namespace}"


@pytest.mark.parametrize(("arguments", "cause"), [({}, "redis_url"), ({"redis_url": "redis://r"}, "api_key")])
def test_the_builder_wants_a_redis_and_a_key(arguments, cause):
    with pytest.raises(StartupError, match=cause):
        app(arguments)


@pytest.mark.slow
def test_the_manifest_streams_through_the_proxy_and_scales_with_a_burst(tmp_path):
    settings = {"model": str(save_toy_model(tmp_path)), "replicas": 1, "max_replicas": 2, "threads": 1}
    settings |= {"max_num_seqs": 4, "scale_up_delay_s": 1, "scale_down_delay_s": 3}
    settings |= {"api_key": "key", "allowed_origins": ["*"]}
    fields = {"max_tokens": 200, "ignore_eos": True, "seed": 1}
    with like_kuberay(settings) as client:

        def count():
            return len(client.cluster()["replicas"])

        with client.stream("Hi", **fields, batch_size=10) as stream:
            assert len(list(stream)) > 5
            expected = stream.result().token_ids
        assert count() == 1
        headers = {"authorization": "Bearer key", "x-request-id": "quay-1", "origin": "https://app.example"}
        body = {"prompt": "Hi", "max_tokens": 1}
        reply = httpx.post(f"{client.address}/v1/completions", json=body, headers=headers, trust_env=False)
        assert (reply.headers["x-request-id"], reply.headers["access-control-allow-origin"]) == (
            "quay-1",
            "*",
        )

        served_by, deadline = set(), time.monotonic() + 180
        while len(served_by) < 2:
            assert time.monotonic() < deadline
            results = client.fan_out("Hi", n=12, **fields, min_token_interval_ms=20).results()
            assert [each.finish_reason for each in results] == ["length"] * 12
            assert results[0].token_ids == expected
            served_by |= {each.replica for each in results}

        # One slow stream on each replica, so that one is under way on whichever leaves.
        slow = [client.submit("Hi", **fields, min_token_interval_ms=200, context_key=key)[0] for key in "ab"]
        eventually(lambda: count() == 1)
        results = [client.attach(each).result() for each in slow]
        assert [each.token_ids for each in results] == [expected] * 2
        print(f"1 → 2 → 1 replicas; the last streams ended on {[each.replica for each in results]}")
