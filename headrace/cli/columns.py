"""Shows a fan-out's streams side by side while they are written."""

from itertools import zip_longest

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from headrace.client import FanOut

_NARROWEST = 19  # so that four fit in 80 columns


def show_side_by_side(streams: FanOut) -> None:
    console, texts = Console(), [""] * len(streams)

    def render(fits: bool = True) -> Group:
        """What does not fit the screen cannot be redrawn, so until the end only the last lines show."""
        across = min(max(console.width // _NARROWEST, 1), len(texts))
        bands = [range(len(texts))[first : first + across] for first in range(0, len(texts), across)]
        width, height = max(console.width // across - 3, 1), max((console.height - 1) // len(bands) - 2, 1)
        tables = []
        for band in bands:
            table = Table(box=box.MINIMAL, show_edge=False, pad_edge=False)
            for index in band:
                table.add_column(str(index + 1), width=width)
            columns = [list(Text(texts[index]).wrap(console, width)) for index in band]
            for row in zip_longest(*(lines[-height:] if fits else lines for lines in columns)):
                table.add_row(*row)
            tables.append(table)
        return Group(*tables)

    try:
        with Live(console=console, get_renderable=render, refresh_per_second=8, transient=True):
            for index, piece in streams.merged():
                texts[index] += piece
    finally:
        console.print(render(fits=False))
