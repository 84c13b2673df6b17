"""The machine's name and its measured ceilings. `python -m benchmarks.machine` prints them."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any


def describe() -> dict[str, Any]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return {"cpu": _cpu_name(), "cores": cores, **_ceilings(cores)}


def _cpu_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.machine()


def _ceilings(cores: int) -> dict[str, Any]:
    source = Path(__file__).with_name("ceilings.c")
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "ceilings")
        try:
            subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", program], check=True)
            return dict(json.loads(subprocess.check_output([program, str(cores)])))
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"The ceilings were not measured: {error}", file=sys.stderr)
            return {}


if __name__ == "__main__":
    print(json.dumps(describe()))
