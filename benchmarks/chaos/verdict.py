"""Judges what the callers saw."""

import math
from bisect import bisect, bisect_left
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from benchmarks import report
from benchmarks.chaos.callers import Json, Seen
from benchmarks.chaos.faults import CUT_CONNECTIONS, MAY_FAIL_STREAMS

_ERROR_WITHIN_S = 15
_MOST_REFUSALS = 60  # half a second apart
_COUNTS = ("Times", "Streams", "Moves", "Errors", "Refused at first")


@dataclass
class Episode:
    fault: str
    began: float
    ended: float = math.inf
    most_pause_s: float | None = None

    def touches(self, seen: Seen) -> bool:
        return seen.began <= self.ended and seen.ended >= self.began


def complaint(seen: Seen, expected: Seen, episodes: list[Episode]) -> str:
    """Empty for a stream that got what was promised."""
    if seen.seqs != list(range(len(seen.seqs))):
        return f"its events were numbered {seen.seqs}"
    ids, text, _ = seen.output
    if seen.failure:
        excuses = [each for each in episodes if each.fault in MAY_FAIL_STREAMS and each.touches(seen)]
        if seen.failure == "disconnected":  # an OpenAI client cannot attach again
            excuses = [each for each in episodes if each.fault in CUT_CONNECTIONS and each.touches(seen)]
        if seen.failure == "hung" or not any(seen.ended <= each.began + _ERROR_WITHIN_S for each in excuses):
            return f"it failed: {seen.failure}"
        is_prefix = ids == expected.output[0][: len(ids)] and expected.output[1].startswith(text)
        return "" if is_prefix else "it changed before it failed"
    if seen.is_openai:
        return "" if seen.output[1:] == expected.output[1:] else f"it changed to {text!r}"
    if [each for each in seen.types if each not in ("placed", "tokens")] != ["start", "end"]:
        return f"its events were {seen.types}"
    return "" if seen.output == expected.output else f"it changed: {seen.output} for {expected.output}"


def delay(seen: Seen, episodes: list[Episode]) -> str:
    """Empty for a stream that never waited longer than promised."""
    for earlier, later in pairwise(seen.token_times):
        limits = [each.most_pause_s for each in episodes if earlier <= each.ended and later >= each.began]
        if limits and None not in limits and later - earlier > max(limits):
            return f"it paused for {later - earlier:.1f} s"
    return f"it was refused {seen.refusals} times" if seen.refusals > _MOST_REFUSALS else ""


def is_idle(state: Json) -> bool:
    return not state["router"]["open"] and not any(
        each["kv_used_tokens"] for each in state["replicas"] + state.get("prefillers", [])
    )


def summarize(streams: list[Seen], episodes: list[Episode]) -> str:
    """What happens counts against the last fault before it."""
    starts = [each.began for each in episodes]
    counts: dict[str, Counter[str]] = {each.fault: Counter() for each in episodes}
    pauses = dict.fromkeys(counts, 0.0)

    def fault_at(time: float) -> str:
        return episodes[max(bisect(starts, time) - 1, 0)].fault

    beginnings, ends = sorted(each.began for each in streams), sorted(each.ended for each in streams)
    for episode in episodes:
        num_touched = bisect(beginnings, episode.ended) - bisect_left(ends, episode.began)
        counts[episode.fault].update(Times=1, Streams=num_touched)
    for seen in streams:
        counts[fault_at(seen.ended)]["Errors"] += bool(seen.failure)
        counts[fault_at(seen.began)]["Refused at first"] += bool(seen.refusals)
        for time in seen.placed_times[1:]:
            counts[fault_at(time)]["Moves"] += 1
        for earlier, later in pairwise(seen.token_times):
            pauses[fault_at(later)] = max(pauses[fault_at(later)], later - earlier)
    rows = ([name, *(str(counts[name][each]) for each in _COUNTS), f"{pauses[name]:.1f}"] for name in counts)
    return report.table(["Fault", *_COUNTS, "Longest pause, s"], sorted(rows))
