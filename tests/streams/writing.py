from headrace.protocol.events import make_event, to_json
from headrace.streams.scripts import Write


def token_event(seq):
    return make_event("tokens", seq, 0, text=f"{seq} ", tokens=[{"id": seq, "position": seq - 1}])


def end_event(seq):
    usage = {"prompt_tokens": 3, "completion_tokens": seq - 1, "cached_tokens": 0}
    return make_event("end", seq, 0, finish_reason="length", usage=usage, timing={})


def write(claim, first, count, ends=False):
    """Events `first` on, each with one token whose id is its seq."""
    seqs = list(range(first, first + count))
    events = [*map(token_event, seqs), *([end_event(first + count)] if ends else [])]
    return Write(
        claim.spec.id, claim.attempt, first, list(map(to_json, events)), first - 1, seqs, first, ends
    )
