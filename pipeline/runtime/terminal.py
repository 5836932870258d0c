"""Bars and tables. Names from a user's files are never read as markup."""

import io
import sys
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console, JustifyMethod
from rich.progress import track
from rich.table import Table

from pipeline.runtime.contract import own_rank

TABLE_WIDTH = 2000  # Cells stay whole, so that a name can be searched for and copied.


def console() -> Console:
    if not Console().is_jupyter:
        return Console(markup=False, emoji=False, highlight=False)
    # rich's own bars for Jupyter need ipywidgets. A notebook also shows a line that is redrawn as in a terminal.
    return Console(markup=False, emoji=False, highlight=False, force_jupyter=False, force_terminal=True, width=120)


def shows_bars() -> bool:
    return (sys.stdout.isatty() or Console().is_jupyter) and own_rank() == 0


def with_bar[Item](items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    """The same items, with a progress bar when there is a terminal or a notebook to show it."""
    yield from track(items, description, total, console=console(), transient=True, disable=not shows_bars())


def table_text(
    columns: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1, width: int = TABLE_WIDTH
) -> str:
    """The first `text_columns` are set to the left, and the figures after them to the right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for position, column in enumerate(columns):
        justify: JustifyMethod = "left" if position < text_columns else "right"
        table.add_column(column, justify=justify, overflow="fold", no_wrap=position > 0)
    for row in rows:
        table.add_row(*(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row))
    text = io.StringIO()
    Console(
        file=text,
        markup=False,
        emoji=False,
        highlight=False,
        color_system=None,
        force_jupyter=False,
        width=width,
    ).print(table)
    return text.getvalue()
