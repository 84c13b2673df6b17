import re
import subprocess
import sys
from statistics import mean

import pytest

from tests.manual import ROOT


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_reward_rises_in_the_rl_loop():
    done = subprocess.run(
        [sys.executable, ROOT / "examples/reinforce.py", "12"], capture_output=True, text=True
    )
    versions, rewards = zip(*re.findall(r"^weights +(\d+): reward (\S+)", done.stdout, re.M), strict=True)
    assert list(map(int, versions)) == list(range(12)), done.stderr
    assert mean(map(float, rewards[-3:])) > mean(map(float, rewards[:3])) + 0.2, rewards
