"""Which replicas Serve sends calls to. `pin.py` is pickled by value, so it cannot keep this itself."""

serving: dict[str, set[str]] = {}  # by application; unknown until the first call to it


def is_serving(application: str, replica_id: str) -> bool:
    """Not while it is starting, nor once it is draining."""
    return application not in serving or replica_id in serving[application]
