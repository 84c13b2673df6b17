import os
import socket
import subprocess
import sys
from contextlib import suppress

import psutil

HEADRACE = [sys.executable, "-m", "headrace"]


def run(*arguments, **options):
    return subprocess.run(
        [*HEADRACE, *map(str, arguments)], capture_output=True, timeout=300, **{"text": True} | options
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def survivors(processes):
    """Those still running, and any that joined their driver's session since."""
    pids = {process.pid for process in processes}
    alive = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if (
                process in processes or os.getsid(process.pid) in pids
            ) and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive
