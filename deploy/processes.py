"""Ends a cluster's processes. They are the members of the session that its driver leads."""

import os
import time
from contextlib import suppress

import psutil


def end_session(session_id: int) -> None:
    """Kills every member but the caller, and any that they start meanwhile."""
    deadline = time.monotonic() + 10
    while (members := _members(session_id)) and time.monotonic() < deadline:
        for member in members:
            with suppress(psutil.Error):
                member.kill()
        time.sleep(0.05)


def _members(session_id: int) -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid != os.getpid() and os.getsid(pid) == session_id:
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    members.append(process)
    return members
