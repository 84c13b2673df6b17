import asyncio
import json
import re
import shlex
import subprocess
from contextlib import nullcontext

import pytest
import typer

import headrace
from headrace.cli import app
from headrace.settings import Settings, load_settings
from tests.manual import PAGES, ROOT, examples
from tests.serving import sse_data

DEFAULT = "http://127.0.0.1:8000"
COMMANDS = [
    line
    for page in PAGES
    for block in examples(page, "sh")
    for line in block.replace("\\\n", "").splitlines()
]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")])
def test_the_python_examples_run(page, cluster, tmp_path, monkeypatch, capsys):
    """On the shared cluster, with short replies. Images and reranking are run where their models are."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(headrace, "local", lambda model: nullcontext(cluster.client))
    (tmp_path / "questions.csv").write_text("prompt\nName a river.\n")
    names = {"client": cluster.client}
    for code in examples(page, "python"):
        if "photo.jpg" not in code and "rerank" not in code:
            code = code.replace("Client()", f"Client({DEFAULT!r})").replace(DEFAULT, cluster.url)
            exec(code, names)
    if "main" in names:
        asyncio.run(names["main"]())
    assert capsys.readouterr().out.strip() or names["vectors"]


def test_the_readmes_request_streams(cluster):
    (curl,) = [line for line in COMMANDS if line.startswith("curl -N")]
    command = [*shlex.split(curl.replace(DEFAULT, cluster.url)), "--noproxy", "*"]
    chunks = sse_data(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


@pytest.mark.parametrize("line", [each for each in COMMANDS if re.search(r"(^|bin/|-- )headrace ", each)])
def test_the_commands_parse(line):
    name, *arguments = shlex.split(line.partition("headrace ")[2], comments=True)
    given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    if name == "serve":
        assert load_settings(**{key: value for key, value in given.items() if key in Settings.model_fields})


def test_every_setting_is_described_and_the_example_loads(tmp_path):
    page = (ROOT / "docs/configuration.md").read_text()
    described = {
        name for row in re.findall(r"^\| (`\w+`.*?) \|", page, re.M) for name in re.findall(r"\w+", row)
    }
    assert described == set(Settings.model_fields)
    (tmp_path / "c.yaml").write_text(examples("docs/configuration.md", "yaml")[0])
    assert load_settings(tmp_path / "c.yaml").replicas == 2


def test_the_example_of_a_family_is_its_file():
    source = (ROOT / "headrace/models/families/mixtral.py").read_text()
    assert examples("docs/adding-a-model.md", "py")[0] == source


def test_the_log_line_is_json():
    assert json.loads(examples("docs/monitoring.md", "json")[0])["status"] == 200


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]
