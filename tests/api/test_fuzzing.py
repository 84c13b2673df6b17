import subprocess
import sys
from pathlib import Path

import pytest

import headrace
from benchmarks.toy_model import save_toy_model
from tests.serving import eventually, is_idle


def test_the_description_has_every_route_and_its_body(http):
    spec = http.get("/openapi.json").json()
    paths = [path for path in spec["paths"] if "/cancel" not in path and "/weight_uploads" not in path]
    posts = [spec["paths"][path]["post"] for path in paths if "post" in spec["paths"][path]]
    assert len(posts) == 22 and all("requestBody" in each for each in posts)
    assert "temperature" in spec["components"]["schemas"]["ChatRequest"]["properties"]


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_schemathesis_finds_no_server_error(tmp_path):
    short = {"override_generation_config": {"max_tokens": 1}}  # it asks for up to a minute between tokens
    with headrace.local(save_toy_model(tmp_path), max_model_len=128, max_num_seqs=256, **short) as client:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{client.address}/openapi.json"]
        command += ["--checks=not_a_server_error", "--seed=1", "--max-examples=100", "--request-timeout=120"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        print(done.stdout)
        assert done.returncode == 0, done.stderr
        eventually(lambda: is_idle(client))
