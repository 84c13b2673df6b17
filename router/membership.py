"""Which replicas Serve sends calls to. `pin.py` is pickled by value, so it cannot keep this itself."""

serving: set[str] | None = None  # unknown until the first call


def is_serving(replica_id: str) -> bool:
    """Not while it is starting, nor once it is draining."""
    return serving is None or replica_id in serving
