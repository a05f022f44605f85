"""Printing results. Text stays text: nothing here reads markup or passes control characters on."""

import sys
from collections.abc import Iterable, Sequence

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNWRAPPED = 10_000
_BAR_CELLS = 10


def console(*, stderr: bool = False) -> Console:
    """Piped output is plain and never wrapped, so that grep finds whole lines."""
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr,
        markup=False,
        highlight=False,
        emoji=False,
        width=None if terminal else _UNWRAPPED,
        force_terminal=terminal,
    )


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(_escaped(character) for character in text)


def _escaped(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]


def say(text: str = "", style: str = "") -> None:
    console().print(Text(printable(text), style), soft_wrap=True)


def print_json(result: object) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(result), indent=2) + b"\n")
    sys.stdout.buffer.flush()


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    cells = [[Text(printable(c)) if isinstance(c, str) else c for c in row] for row in rows]
    if not sys.stdout.isatty():
        _print_columns([list(headings), *([cell.plain for cell in row] for row in cells)])
        return
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in cells:
        table.add_row(*row)
    console().print(table)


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
