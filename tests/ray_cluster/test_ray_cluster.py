"""Headrace on a Ray cluster that it did not start. The tests share one deployment."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.ray_head import RAY, ray_head
from tests.cli.running import run, serving
from tests.serving import eventually

ROOT = Path(__file__).parents[2]
KEY = "s3cret"


@pytest.fixture(scope="module")
def head():
    with ray_head("--num-cpus=4", "--num-gpus=1", CUDA_VISIBLE_DEVICES="99") as head:
        head.environment.update(HEADRACE_API_KEY=KEY, HEADRACE_NAMESPACE="shared")
        yield head


@pytest.fixture(scope="module")
def arguments(head, smollm, redis_url):
    return ["--model", smollm, "--address", head.address, "--redis-url", redis_url, "--threads", 1]


@pytest.fixture(scope="module")
def url(head, arguments):
    done = run("serve", "--port", 0, "--detach", "--backend", "cpu", *arguments, env=head.environment)
    assert done.returncode == 0, done.stderr
    return re.search(r"ready at (\S+)\.", done.stdout)[1]


def python(head, *arguments, cwd=ROOT, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=head.environment | variables, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_suite(head, url, redis_url, way, checkout):
    """The checkout's own suite, with its own client."""
    options = {"address": {"http": url, "auto": "auto"}.get(way.split()[0], head.client_address)}
    options |= {"redis_url": redis_url} if "redis" in way else {}
    suite = ["-m", "pytest", "--noconftest", "-pno:cacheprovider", "tests/ray_cluster/suite.py"]
    suite += ["-k", "not passed_into"] if way in ("http", "ray and redis") else []
    suite += ["-k", "streamed or cancel or fan_out"] if way == "http and redis" else []
    return python(head, *suite, cwd=checkout, SUITE_CLIENT=json.dumps(options))


@pytest.mark.parametrize(
    "way",
    ["http", "ray", pytest.param("auto", marks=pytest.mark.slow), "ray and redis"],
)
def test_the_suite(head, url, redis_url, way):
    assert " passed" in run_suite(head, url, redis_url, way, ROOT)


@pytest.mark.parametrize(
    "way",
    [
        "http",
        "http and redis",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("ray", "auto", "ray and redis")),
    ],
)
def test_the_first_releases_client(head, url, redis_url, way, released):
    assert str(released) in python(head, "-c", "import headrace; print(headrace)", cwd=released)
    assert " passed" in run_suite(head, url, redis_url, way, released)


def test_it_joins_the_programs_connection_and_leaves_it_open(head, url):
    program = f"""
import headrace, ray
from headrace.client.over_ray import join_ray
join_ray({head.client_address!r})
kept = ray.put("kept")
with headrace.Client("auto") as client:
    print(client.generate("Hi", max_tokens=1).finish_reason)
try:
    headrace.Client({head.client_address!r}, namespace="other").cluster()
except headrace.UnavailableError as error:
    print(error, ray.get(kept))
"""
    assert re.search(r"length\n.*no Headrace in the namespace 'other'.* kept", python(head, "-c", program))


@pytest.mark.parametrize("over_ray_client", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("setup", "advice"),
    [
        ("os.environ['RAY_AUTH_TOKEN'] = 'f' * 64", "RAY_AUTH_TOKEN_PATH"),
        ("os.environ['RAY_AUTH_MODE'] = 'disabled'", "RAY_AUTH_MODE=token"),
        ("import ray; ray.__version__ = '2.1.0'", "has Ray 2.1.0 on Python"),
    ],
    ids=["wrong token", "no token", "version"],
)
def test_a_mismatch_says_what_to_do(head, over_ray_client, setup, advice):
    address = head.client_address if over_ray_client else "auto"
    program = f"import os, headrace\n{setup}\ntry: headrace.Client({address!r})\n"
    assert advice in python(head, "-c", program + "except headrace.HeadraceError as error: print(error)")


@pytest.mark.slow
def test_the_examples(head, url):
    assert "[' Paris', ' Tokyo']" in python(head, "examples/ray_client.py", head.client_address)
    assert len(re.findall(r"\(\d+ tokens cached\)", python(head, "examples/questions.py", url))) == 3
    assert re.fullmatch(r"Answer: \d+ with [2-5] votes\n", python(head, "examples/voting.py", url))
    assert "{'country': 'Japan', 'capital': 'Tokyo'}" in python(head, "examples/ray_data.py")


@pytest.mark.parametrize(
    "command",
    [
        "python ray_job.py IN OUT",
        pytest.param("headrace fanout IN -o OUT --max-tokens 3", marks=pytest.mark.slow),
    ],
)
def test_a_job_runs_under_ray_job_submit(head, url, tmp_path, command):
    files = {"IN": tmp_path / "in.txt", "OUT": tmp_path / "out.jsonl"}
    files["IN"].write_text("The sea\nThe sky\n")
    variables = {name: value for name, value in head.environment.items() if name.startswith("HEADRACE")}
    submit = ["job", "submit", "--address", head.dashboard, "--working-dir", "examples"]
    submit += ["--runtime-env-json", json.dumps({"env_vars": variables}), "--"]
    log = python(head, *RAY[1:], *submit, *(files.get(each, each) for each in command.split()))
    assert "2 answered" in log and "cluster of its own" not in log
    assert sorted(json.loads(line)["id"] for line in files["OUT"].read_text().splitlines()) == [1, 2]


def test_stop_removes_it(head, url):
    assert run("stop", "--address", head.client_address, env=head.environment).returncode == 0
    assert "Cannot reach" in run("status", "--url", url).stderr
    assert "runs no Headrace" in run("stop", "--address", head.address, env=head.environment).stderr


@pytest.mark.slow
def test_a_replica_that_cannot_use_its_gpu_fails_the_start_and_gives_it_back(head, arguments):
    done = run("serve", "--port", 0, *arguments, "--namespace", "lent", env=head.environment)
    assert done.returncode == 1 and "Ray gave this replica a GPU, and torch" in done.stderr
    eventually(lambda: free(head, "GPU") == 1)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["Ctrl-C", "stop"])
def test_a_serve_that_waits_borrows_a_core_until_it_ends(head, arguments, ending):
    before = free(head, "CPU")
    with serving(*arguments, "--backend", "cpu", "--namespace", "lent", env=head.environment) as (server, _):
        assert free(head, "CPU") == before - 1
        if ending == "stop":
            assert run("stop", "--namespace", "lent", env=head.environment).returncode == 0
        else:
            server.send_signal(signal.SIGINT)
        assert server.wait(120) == 0
    eventually(lambda: free(head, "CPU") == before)


def free(head, resource):
    program = f"import ray; ray.init('auto'); print(ray.available_resources().get({resource!r}, 0))"
    return float(python(head, "-c", program))
