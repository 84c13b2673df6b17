"""Where the gateways of `headrace serve` write the request log. They have another folder and home."""

import fcntl
import os
from pathlib import Path

from headrace.api.log_file import open_log
from headrace.protocol.errors import StartupError

OWN_OUTPUTS = {"/dev/stdout": 1, "/dev/stderr": 2}  # in a gateway, these would be Ray's logs


def default_request_log(namespace: str) -> str:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return f"{state}/headrace/requests-{namespace}.jsonl"


def locate_request_log(path: str) -> str:
    """An absolute path that can be written. Raises StartupError."""
    if path in OWN_OUTPUTS:
        descriptor = OWN_OUTPUTS[path]
        located = f"/proc/{os.getpid()}/fd/{descriptor}"
        # If it is a file, this process would otherwise write over the lines that gateways have appended.
        fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_APPEND)
    else:
        located = os.path.abspath(os.path.expanduser(path))
    try:
        Path(located).parent.mkdir(parents=True, exist_ok=True)
        os.close(open_log(located))
    except OSError as error:
        raise StartupError(f"Cannot write the request log {path}: {error.strerror}.") from None
    return located
