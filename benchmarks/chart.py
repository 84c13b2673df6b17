"""Draws the JSON output of `python -m benchmarks` as an SVG bar chart, one panel to a workload."""

import argparse
import json
from html import escape
from pathlib import Path
from typing import Any

WIDTH, MARGIN, BAR_LEFT, BAR_WIDTH, ROW = 720, 16, 180, 470, 20
COLOURS = {"headrace": "#0b62c4", "engine": "#9cc3ee", "peer": "#7d8590", "transformers": "#c4c9d0"}


def draw(results: dict[str, Any]) -> str:
    machine = results["machine"]
    title = f"{Path(results['model']).name} on {machine['cores']} cores of {machine['cpu']}"
    shapes = [
        _text(MARGIN, 26, title, 'font-size="15" font-weight="bold"'),
        _text(
            MARGIN, 44, "Bars are medians; lines run from the slowest round to the fastest.", 'fill="#57606a"'
        ),
    ]
    y = 52
    for workload in results["workloads"]:
        bars = [
            (name, target["kind"], target["workloads"][workload])
            for name, target in results["targets"].items()
            if workload in target["workloads"]
        ]
        if not bars:
            continue
        y += ROW + 8
        counted = "prompt" if workload == "prefill" else "output"
        shapes.append(_text(MARGIN, y, f"{workload}: {counted} tokens/s", 'font-weight="bold"'))
        scale = BAR_WIDTH / max(max(figures["rates"]) for _, _, figures in bars)
        for name, kind, figures in sorted(bars, key=lambda bar: -bar[2]["rate"]):
            y += ROW
            shapes += _bar(y, name, COLOURS[kind], figures, scale)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + MARGIN}" '
            f'viewBox="0 0 {WIDTH} {y + MARGIN}" font-family="sans-serif" font-size="12" fill="#1f2328">',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _bar(y: int, name: str, colour: str, figures: dict[str, Any], scale: float) -> list[str]:
    rate = figures["rate"]
    low, high = (BAR_LEFT + scale * end(figures["rates"]) for end in (min, max))
    return [
        _text(BAR_LEFT - 8, y, name, 'text-anchor="end"'),
        f'<rect x="{BAR_LEFT}" y="{y - 12}" width="{scale * rate:.1f}" height="15" fill="{colour}"/>',
        f'<path d="M{low:.1f} {y - 4.5}H{high:.1f}" stroke="#1f2328"/>',
        _text(high + 6, y, f"{rate:,.{int(rate < 100)}f}"),
    ]


def _text(x: float, y: int, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(content)}</text>'


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("svg", type=Path)
    args = parser.parse_args()
    args.svg.write_text(draw(json.loads(args.results.read_text())), encoding="utf-8")


if __name__ == "__main__":
    main()
