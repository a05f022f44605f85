"""Printing results. Text stays text: nothing here reads markup or passes control characters on."""

import os
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from moorage_common.printing import json_text, printable

_UNWRAPPED = 10_000
_BAR_CELLS = 10
_GAP = 2
_NARROWEST_TEXT = 32


def console(*, stderr: bool = False) -> Console:
    """Piped output is plain and never wrapped, so that grep finds whole lines.

    Under NO_COLOR a terminal gets no bold either.
    """
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr,
        markup=False,
        highlight=False,
        emoji=False,
        width=None if terminal else _UNWRAPPED,
        force_terminal=terminal,
        color_system=None if os.environ.get("NO_COLOR") else "auto",
    )


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def say(text: str = "", style: str = "") -> None:
    console().print(line(text, style), soft_wrap=True)


def heading(text: str) -> None:
    say()
    say(text, "bold")


def show_notes(notes: tuple[str, ...]) -> None:
    if notes:
        say()
    for note in notes:
        say(f"Note: {note}", "yellow")


def print_lines(lines: Iterable[Text]) -> None:
    if sys.stdout.isatty():
        console().print(Text("\n").join(lines), soft_wrap=True)
    else:  # A large fleet is a million lines, and rich takes far longer over each.
        print("\n".join(each.plain for each in lines))


def print_json(result: object) -> None:
    print(json_text(result), flush=True)


def warn(text: str) -> None:
    console(stderr=True).print(printable(text), soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], none: str = "") -> None:
    """A cell that is None shows as a dash. `none` is said in place of a table with no rows."""
    cells = [[_cell(each) for each in row] for row in rows]
    if none and not cells:
        say(none)
    elif not sys.stdout.isatty():
        _print_columns([list(headings), *([cell.plain for cell in row] for row in cells)])
    else:
        _print_fitted(console(), headings, cells)


def _cell(value: object) -> Text:
    return value if isinstance(value, Text) else line("-" if value is None else str(value))


def _print_fitted(screen: Console, headings: Sequence[str], cells: list[list[Text]]) -> None:
    """No ID or bar is broken across lines. The columns that do not fit go under their row."""
    columns = list(zip(map(Text, headings), *cells, strict=True))
    widths = _widths(columns, screen.width)
    shown = len(widths)

    def table(rows: Iterable[Sequence[Text]]) -> Table:
        made = Table.grid(padding=(0, _GAP))
        for width in widths:
            made.add_column(width=width, overflow="fold")
        for row in rows:
            made.add_row(*row[:shown])
        return made

    head = [Text(each, "bold") for each in headings]
    if shown == len(columns):
        screen.print(table([head, *cells]))
        return
    screen.print(table([head]))
    for row in cells:
        screen.print(table([row]))
        rest = zip(headings[shown:], row[shown:], strict=True)
        parts = [Text.assemble((f"{name} ", "dim"), c) for name, c in rest if c.plain.strip("-")]
        for packed in _packed(parts, screen.width - _GAP):
            screen.print(Padding(packed, (0, 0, 0, _GAP), expand=False))


def _widths(columns: Sequence[Sequence[Text]], room: int) -> list[int]:
    """Of the leading columns that fit. Only long text is wrapped, and only between words."""
    widths: list[int] = []
    for column in columns:
        longest = max(each.cell_len for each in column)
        words = (cell_len(word) for each in column for word in each.plain.split())
        least = longest if longest <= _NARROWEST_TEXT else max(_NARROWEST_TEXT, *words)
        if least > room:
            break
        widths.append(least)
        room -= least + _GAP
    room += _GAP
    for n, width in enumerate(widths):
        widths[n] = min(width + room, max(each.cell_len for each in columns[n]))
        room -= widths[n] - width
    return widths or [room - _GAP]


def _packed(parts: Iterable[Text], width: int) -> list[Text]:
    lines: list[Text] = []
    for part in parts:
        if lines and lines[-1].cell_len + _GAP + part.cell_len <= width:
            lines[-1] = Text.assemble(lines[-1], " " * _GAP, part)
        else:
            lines.append(part)
    return lines


def _print_columns(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(c.ljust(width) for c, width in zip(row, widths, strict=True)).rstrip())


def usage_bar(used: int, capacity: int) -> Text:
    """`[###.......] 3/10`. Any use at all fills a cell, and only full use fills the last."""
    if used >= capacity:
        filled = _BAR_CELLS if used else 0
    else:
        filled = min(_BAR_CELLS - 1, -(-used * _BAR_CELLS // capacity))
    style = "red" if used > capacity else "yellow" if filled >= _BAR_CELLS - 1 else "green"
    excess = f" ({used - capacity} over)" if used > capacity else ""
    return Text.assemble(
        "[", ("#" * filled, style), "." * (_BAR_CELLS - filled), f"] {used}/{capacity}{excess}"
    )


def moment(at: datetime) -> str:
    """As the journal writes a time."""
    return f"{at:%Y-%m-%dT%H:%M:%SZ}"
