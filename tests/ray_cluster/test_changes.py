"""Several models and live weights on a Ray cluster of two nodes that Headrace did not start."""

import json
import re

import pytest

import headrace
from benchmarks.like_kuberay import like_kuberay
from benchmarks.ray_head import ray_head, ray_worker
from tests.cli.running import run
from tests.manager.changing import ADMIN_KEY, API_KEY, PROMPT, SAMPLED, check, save_model
from tests.ray_cluster.test_ray_cluster import python
from tests.serving import eventually
from tests.tiny_models import load_with_transformers

pytestmark = pytest.mark.slow
PUSH = """
import sys, headrace, safetensors.torch
with headrace.Client(sys.argv[1]) as client:
    print(client.admin.update_weights(safetensors.torch.load_file(sys.argv[2]), model="b"))
"""
APPLICATIONS = "import ray, ray.serve; ray.init('auto'); print(len(ray.serve.status().applications))"


def test_tensors_go_through_the_object_store_and_stop_removes_every_model(redis_url, tmp_path):
    folders = [save_model(tmp_path / str(seed), seed=seed) for seed in range(3)]
    models = json.dumps([{"model": str(folders[0]), "served_model_name": "b", "replicas": 2}])
    with ray_head("--num-cpus=2", HEADRACE_ADMIN_KEY=ADMIN_KEY) as head, ray_worker(head, 1):
        flags = ["--address", head.address, "--redis-url", redis_url, "--threads", 1, "--models", models]
        done = run("serve", folders[0], "--port", 0, "--detach", *flags, env=head.environment)
        assert done.returncode == 0, done.stderr
        with headrace.Client(re.search(r"ready at (\S+)\.", done.stdout)[1]) as client:
            assert len({each["node"] for each in client.cluster()["replicas"]}) == 2
            for number, address in enumerate((head.client_address, "auto"), 1):
                version = python(head, "-c", PUSH, address, folders[number] / "model.safetensors")
                assert version.split()[-1] == str(number)
                check(client.generate(PROMPT, model="b", **SAMPLED), load_with_transformers(folders[number]))
            check(client.generate(PROMPT, **SAMPLED), load_with_transformers(folders[0]))
        assert run("stop", "--address", head.address, env=head.environment).returncode == 0
        eventually(lambda: python(head, "-c", APPLICATIONS).split()[-1] == "0")


def test_a_serve_config_has_several_models_and_takes_weights_through_its_proxy(tmp_path):
    first, second = (save_model(tmp_path / str(seed), seed=seed) for seed in range(2))
    settings = {"model": str(first), "replicas": 1, "max_replicas": 1, "threads": 1, "api_key": API_KEY}
    settings |= {"admin_key": ADMIN_KEY, "models": [{"model": str(first), "served_model_name": "b"}]}
    with like_kuberay(settings) as user, headrace.Client(user.address, admin_key=ADMIN_KEY) as admin:
        check(user.fan_out(PROMPT, model="b", **SAMPLED).results()[0], load_with_transformers(first))
        admin.admin.update_weights((updated := load_with_transformers(second)).state_dict(), model="b")
        check(user.generate(PROMPT, model="b", **SAMPLED), updated)
        admin.admin.remove_model("b")
        assert user.models() == [str(first)]
