import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.chaos.faults import FAULTS

LEFT_OUT = (
    "kill_node",
    "kill_routers_node",
    "poison",
    "scale_down",
    "redeploy",
    "drain_node",
    "kill_peer",
)  # each waits for replicas to start


def run(program, *arguments):
    """The rows of its table, by fault."""
    command = [sys.executable, "-m", program, *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return {line.split()[1]: line.split("|") for line in done.stdout.splitlines() if line.startswith("| ")}


@pytest.mark.timeout(800)
def test_streams_survive_the_faults():
    faults = [each for each in FAULTS if each not in LEFT_OUT]
    arguments = ["--streams", "60", "--rounds", "1", "--replica-timeout-s", "4", "--busy"]
    rows = run("benchmarks.chaos", *arguments, "--faults", *faults)
    assert all(int(rows[fault][4]) for fault in ("kill_replica", "hang_replica")), rows
    assert int(rows["prefill"][2]) and int(rows["prefill"][3]), rows


@pytest.mark.slow
def test_streams_survive_overlapping_faults_without_ray():
    rows = run("benchmarks.chaos.bulk", "--streams", "1000", "--count", "30")
    assert int(rows["kill_replica"][2]) and sum(int(row[4]) for row in list(rows.values())[2:]), rows
