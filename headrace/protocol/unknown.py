"""The answer to a request for a model that the cluster does not have."""

from headrace.protocol.errors import NotFoundError

_MOST_LISTED = 100


def unknown_model(name: str, known: list[str]) -> NotFoundError:
    listed = [repr(each) for each in known[:_MOST_LISTED]]
    if len(known) > _MOST_LISTED:
        listed.append(f"{len(known) - _MOST_LISTED} more")
    served = " and ".join(filter(None, (", ".join(listed[:-1]), listed[-1])))
    return NotFoundError(f"This cluster serves {served}, not {name[:200]!r}.", "model", "model_not_found")
