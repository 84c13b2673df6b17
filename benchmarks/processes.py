"""Memory and CPU time of a target's processes, read between runs so that no run is disturbed."""

import re
from contextlib import suppress
from pathlib import Path

import psutil


def tree(pid: int | None) -> list[psutil.Process]:
    if pid is not None:
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            return [root, *root.children(recursive=True)]
    return []


def find_server(host: str, port: int) -> int | None:
    """The root process of the server at a loopback address, if this user may see it."""
    if host not in ("127.0.0.1", "localhost", "::1"):
        return None
    with suppress(psutil.Error):
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr[1] == port and connection.pid:
                # Headrace listens in a Ray actor; the rest of the cluster hangs from `headrace serve`.
                parents = psutil.Process(connection.pid).parents()
                return next((parent.pid for parent in parents if _is_headrace_serve(parent)), connection.pid)
    return None


def _is_headrace_serve(process: psutil.Process) -> bool:
    words = [Path(word).name for word in process.cmdline()]
    return "headrace" in words and "serve" in words


def cpu_seconds(pid: int | None) -> float:
    total = 0.0
    for process in tree(pid):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])  # with children that have ended, so the total never falls
    return total


def reset_peak_memory(pid: int | None) -> None:
    for process in tree(pid):
        with suppress(OSError):
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets VmHWM and nothing else


def peak_memory(pid: int | None) -> int | None:
    """Bytes: each process's PSS now, plus what it has given back since its resident set was largest."""
    total = 0
    for process in tree(pid):
        with suppress(psutil.Error, OSError):
            if psutil.LINUX:
                status = Path(f"/proc/{process.pid}/status").read_text()
                kib = {name: int(size) for name, size in re.findall(r"(VmHWM|VmRSS):\s+(\d+)", status)}
                total += process.memory_full_info().pss + 1024 * (kib.get("VmHWM", 0) - kib.get("VmRSS", 0))
            else:
                total += process.memory_info().rss
    return total or None
