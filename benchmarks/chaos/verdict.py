"""Judges what the callers saw."""

from itertools import pairwise
from typing import NamedTuple

from benchmarks import report
from benchmarks.chaos.callers import Seen
from benchmarks.chaos.faults import MAY_FAIL_STREAMS

_ERROR_WITHIN_S = 15


class Episode(NamedTuple):
    fault: str
    began: float
    ended: float

    def touches(self, seen: Seen) -> bool:
        return seen.began <= self.ended and seen.ended >= self.began


def complaint(seen: Seen, expected: Seen, episodes: list[Episode]) -> str:
    """Empty for a stream that got what was promised."""
    if seen.seqs != list(range(len(seen.seqs))):
        return f"its events were numbered {seen.seqs}"
    ids, text, _ = seen.output
    if seen.failure:
        excuses = [each for each in episodes if each.fault in MAY_FAIL_STREAMS and each.touches(seen)]
        if seen.failure == "hung" or not any(seen.ended <= each.began + _ERROR_WITHIN_S for each in excuses):
            return f"it failed: {seen.failure}"
        is_prefix = ids == expected.output[0][: len(ids)] and expected.output[1].startswith(text)
        return "" if is_prefix else "it changed before it failed"
    if [each for each in seen.types if each not in ("placed", "tokens")] != ["start", "end"]:
        return f"its events were {seen.types}"
    return "" if seen.output == expected.output else f"it changed: {seen.output} for {expected.output}"


def summarize(streams: list[Seen], episodes: list[Episode]) -> str:
    rows = []
    for fault in dict.fromkeys(each.fault for each in episodes):
        own = [each for each in episodes if each.fault == fault]
        touched = [seen for seen in streams if any(each.touches(seen) for each in own)]
        pauses = [
            later - earlier
            for seen in touched
            for earlier, later in pairwise(seen.token_times)
            if any(earlier <= each.ended and later >= each.began for each in own)
        ]
        moves = [
            at
            for seen in touched
            for at in seen.placed_times[1:]
            if any(each.began <= at <= each.ended for each in own)
        ]
        counts = [len(own), len(touched), len(moves)]
        counts += [sum(bool(each.failure) for each in touched), sum(bool(each.refusals) for each in touched)]
        rows.append([fault, *map(str, counts), f"{max(pauses, default=0):.1f}"])
    header = ["Fault", "Times", "Streams", "Moves", "Errors", "Refused at first", "Longest pause, s"]
    return report.table(header, sorted(rows))
