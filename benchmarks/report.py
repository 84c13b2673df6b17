"""Summarizes the runs as plain data, which is the JSON output, and shows that data as Markdown."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from statistics import median
from typing import TYPE_CHECKING, Any

from benchmarks.timing import percentile

if TYPE_CHECKING:  # it needs psutil, which a bare GPU box may lack
    from benchmarks.rounds import Entrant, Run

Json = dict[str, Any]


def summarize(entrants: list[Entrant], workloads: list[str]) -> Json:
    targets = {
        entrant.name: {
            "kind": entrant.kind,
            "workloads": {name: _figures(runs) for name, runs in entrant.runs.items() if entrant.takes(name)},
            "failures": entrant.failures,
        }
        for entrant in entrants
    }
    return {"targets": targets, "workloads": {name: _compare(targets, name) for name in workloads}}


def _figures(runs: list[Run]) -> Json:
    rates = [run.rate for run in runs]
    timings = [timing for run in runs for timing in run.timings]
    gaps = [1e3 * gap for timing in timings for gap in timing.gaps]
    return {
        "rate": median(rates),
        "rates": rates,
        "first_token_ms": 1e3 * median(timing.first_token for timing in timings),
        "gap_ms": {"p50": percentile(gaps, 50), "p99": percentile(gaps, 99)} if gaps else None,
        "peak_memory_mb": max((run.peak_memory / 1e6 for run in runs if run.peak_memory), default=None),
        "others_cpu": median(run.others_cpu for run in runs),
    }


def _compare(targets: Json, workload: str) -> Json:
    """Headrace's median rate over each other target's."""
    rates = {
        name: t["workloads"][workload]["rate"] for name, t in targets.items() if workload in t["workloads"]
    }
    peers = [name for name in rates if targets[name]["kind"] == "peer"]
    ours = rates.pop("headrace", None)
    return {
        "best_peer": max(peers, key=rates.__getitem__, default=None),
        "ratios": {name: ours / rate for name, rate in rates.items()} if ours else {},
    }


def markdown(results: Json) -> str:
    def each_target(title: str, show: Callable[[Json], str]) -> str:
        def cell(target: Json, workload: str) -> str:
            figures = target["workloads"].get(workload)
            return show(figures) if figures else "failed" if workload in target["failures"] else ""

        rows = [
            [name, *(cell(target, workload) for workload in results["workloads"])]
            for name, target in results["targets"].items()
        ]
        return table([title, *results["workloads"]], rows)

    sections = [
        _setting(results),
        each_target("Tokens/s: median (min-max)", _rate),
        _ratios(results),
        each_target("First token, median ms", lambda figures: f"{figures['first_token_ms']:,.0f}"),
        each_target("Gap between chunks, p50 / p99 ms", _gaps),
        each_target("Peak memory, MB", _memory),
        each_target("Cores used by waiting targets", lambda figures: f"{figures['others_cpu']:.2f}"),
        *(
            f"{name} failed on {workload}: {reason}"
            for name, target in results["targets"].items()
            for workload, reason in target["failures"].items()
        ),
    ]
    return "\n\n".join(filter(None, sections))


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _setting(results: Json) -> str:
    machine = results["machine"]
    text = f"{results['model']} on {machine['cores']} cores of {machine['cpu']}. Rounds: {results['rounds']}."
    if results["scale"] != 1:
        text += f" Lengths are scaled by {results['scale']}."
    if "read_gb_s" in machine:
        text += f"\nCeilings: {machine['read_gb_s']} GB/s read, {machine['fma_gflop_s']} GFLOP/s in float32"
        if "dot_gop_s" in machine:
            text += f", {machine['dot_gop_s']} GOP/s in 16 bits (`{machine['dot_instruction']}`)"
        text += "."
    return text


def _ratios(results: Json) -> str:
    def cell(comparison: Json, name: str) -> str:
        ratio = comparison["ratios"].get(name)
        return f"{ratio:.2f}×" if ratio else ""

    def best(comparison: Json) -> str:
        text = cell(comparison, comparison["best_peer"])
        return text and f"{text} ({comparison['best_peer']})"

    comparisons = results["workloads"].values()
    rows = [["best peer", *map(best, comparisons)]]
    rows += [[name, *(cell(comparison, name) for comparison in comparisons)] for name in results["targets"]]
    rows = [row for row in rows if any(row[1:])]
    return table(["Headrace's rate over", *results["workloads"]], rows) if rows else ""


def _rate(figures: Json) -> str:
    digits = int(figures["rate"] < 100)
    rate, low, high = (
        f"{x:,.{digits}f}" for x in (figures["rate"], min(figures["rates"]), max(figures["rates"]))
    )
    return f"{rate} ({low}-{high})"


def _gaps(figures: Json) -> str:
    return "{p50:,.0f} / {p99:,.0f}".format(**figures["gap_ms"]) if figures["gap_ms"] else ""


def _memory(figures: Json) -> str:
    return f"{figures['peak_memory_mb']:,.0f}" if figures["peak_memory_mb"] else ""
