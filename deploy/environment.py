"""The environment in which a Ray head stays on loopback and contacts nobody."""

import os
import site
from pathlib import Path

# With its defaults, an idle Ray takes a fifth of a core from the replicas.
QUIET_RAY = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
}


def private_ray_environment(folder: Path) -> dict[str, str]:
    """For a child process, never for the caller's own. Writes a home for it into `folder`."""
    home = folder / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")  # without it, Ray asks cloud metadata addresses
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("RAY_AUTH", "RAY_ADDRESS"))
    }
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return inherited | {
        "HOME": str(home),
        "HF_HOME": os.path.abspath(os.path.expanduser(os.environ.get("HF_HOME") or cache / "huggingface")),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_TMPDIR": str(folder),
        "RAY_AUTH_MODE": "token",  # each Serve replica opens a gRPC port on all interfaces
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes the node's address loopback, on Linux too
        "RAY_worker_niceness": "0",  # by default any other program outranks the replicas
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
