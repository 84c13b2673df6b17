import json
import subprocess

import pytest
from rich.console import Console

from headrace.cli.status import model_tables
from tests.cli.running import HEADRACE, on_a_terminal, run
from tests.serving import user

GREEDY = ["--temperature", 0, "--max-tokens", 10]


def test_generate(cluster):
    expected = cluster.client.chat("Name a café.\nBriefly.", temperature=0, max_tokens=10).text + "\n"
    assert run("generate", "Name a café.\nBriefly.", "--url", cluster.url, *GREEDY).stdout == expected
    saved = "Name a café.\r\nBriefly.".encode("utf-8-sig")
    assert (
        run("generate", "-", "--url", cluster.url, *GREEDY, input=saved, text=False).stdout.decode()
        == expected
    )


def test_generate_several_raw(cluster):
    output = run(
        "generate", "The sea", "--raw", "-n", 2, "--seed", 1, "--max-tokens", 5, "--url", cluster.url
    ).stdout
    first, second = (cluster.client.generate("The sea", seed=seed, max_tokens=5).text for seed in (1, 2))
    assert output == f"--- 1 of 2 ---\n{first}\n--- 2 of 2 ---\n{second}\n"


def test_on_a_terminal_several_answers_stand_side_by_side(cluster):
    screen = on_a_terminal(
        "generate", "The capital of France is", "--raw", "-n", 4, "--url", cluster.url, *GREEDY
    )
    text = cluster.client.generate("The capital of France is", temperature=0, max_tokens=10).text
    assert [cell.split()[-1] for cell in screen.splitlines()[-1].split("│")] == [text.split()[-1]] * 4


def test_chat_keeps_the_conversation_and_survives_a_refusal(cluster):
    done = run(
        "chat",
        "--url",
        cluster.url,
        *GREEDY,
        input=f"I am Ada.\n\n{'word ' * 2000}\nWho am I?\n/reset\nI am Ada.\n",
    )
    first = cluster.client.chat("I am Ada.", temperature=0, max_tokens=10).text
    history = [*user("I am Ada."), {"role": "assistant", "content": first}, *user("Who am I?")]
    second = cluster.client.chat(history, temperature=0, max_tokens=10).text
    assert done.stdout == f"{first}\n{second}\n{first}\n"
    assert "the limit is 921" in done.stderr


def test_a_refusal_is_one_line(cluster):
    done = run("generate", "Hi", "--url", cluster.url, "--temperature", -1)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "temperature" in done.stderr


def test_status(cluster):
    output = run("status", "--url", cluster.url).stdout
    assert all(replica["id"] in output for replica in cluster.client.cluster()["replicas"])


def test_status_as_json(cluster):
    state = json.loads(run("status", "--json", "--url", cluster.url).stdout)
    assert state.keys() == cluster.client.cluster().keys() and len(state["replicas"]) == 2


@pytest.mark.slow
def test_a_watched_status_as_json_is_a_line_a_second(cluster):
    command = [*HEADRACE, "status", "--json", "--watch", "--url", cluster.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watching:
        lines = [watching.stdout.readline() for _ in range(2)]
        watching.terminate()
    assert [json.loads(line).keys() for line in lines] == [cluster.client.cluster().keys()] * 2


def test_a_watched_status_shows_trends(cluster):
    state, pasts, console = cluster.client.cluster(), {}, Console(width=100, record=True)
    for running in (0, 2, 4):
        busy = [each | {"running": running, "queued": 0} for each in state["replicas"]]
        console.print(model_tables(state | {"replicas": busy}, pasts))
    assert console.export_text().count("▁▅█") == 2
