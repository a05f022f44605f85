"""Printing the report of a heal run or an undo."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from rich.text import Text

from moorage_common.wire.heal import EXIT_STATUS, HealReport, ReportedFinding, RowChange
from moorage_reconciler.cli.output.text import console, print_json, print_table, say

_MOST_LISTED_WHEN_HARMLESS = 10
_STYLES = {"planned": "yellow", "done": "green", "refused": "red", "left": ""}

ShowProgress = Callable[[str, int, int], None]
"""Takes the phase, how much of it is done, and its total."""


def show_report(report: HealReport, *, as_json: bool = False, verbose: bool = False) -> int:
    """Print it, and return the exit status that it calls for."""
    if as_json:
        print_json(report)
    else:
        _print_findings(report.findings, verbose)
        for line in (*_summary(report), *report.notes):
            say(line)
    return EXIT_STATUS[report.standing]


@contextlib.contextmanager
def progress_bar() -> Iterator[ShowProgress]:
    """Drawn on stderr if that is a terminal without NO_COLOR, and gone when the work ends."""
    if not sys.stderr.isatty() or os.environ.get("NO_COLOR"):
        yield lambda *_: None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    columns = ("{task.description}", BarColumn(), MofNCompleteColumn())
    with Progress(*columns, console=console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda phase, done, total: bar.update(
            task, description=phase, completed=done, total=total
        )


def _print_findings(findings: Sequence[ReportedFinding], verbose: bool) -> None:
    harmless = Counter(finding.kind for finding in findings if _is_harmless(finding))
    many = {k: n for k, n in harmless.items() if n > _MOST_LISTED_WHEN_HARMLESS and not verbose}
    listed = [each for each in findings if not (each.kind in many and _is_harmless(each))]
    if listed:
        rows = [row for finding in listed for row in _rows(finding, verbose)]
        shown = 6 + any(each.id for each in listed)  # A cloud's findings, or an undo's, have none.
        headings = ["KIND", "CONSUMER", "GUEST", "HOST", "ACTION", "REASON", "ID"]
        print_table(headings[:shown], (row[:shown] for row in rows))
        say()
    for kind, count in many.items():
        say(f"{count} {kind} findings need no action; --verbose lists them.")


def _is_harmless(finding: ReportedFinding) -> bool:
    return finding.standing == "ok" and finding.outcome == "left"


def _rows(finding: ReportedFinding, verbose: bool) -> Iterator[list[str | Text]]:
    action = {
        "planned": f"would {finding.action}",
        "done": f"{finding.action}: done",
        "refused": f"{finding.action}: refused",
        "left": "accepted" if finding.accepted else finding.action,
    }[finding.outcome]
    hosts = ", ".join(finding.hosts) or "-"
    styled = Text(action, _STYLES[finding.outcome])
    who = finding.consumer or "-", finding.guest or "-"
    yield [finding.kind, *who, hosts, styled, finding.reason, finding.id or "-"]
    for change in finding.changes if verbose else ():
        yield ["", "", "", "", "", f"  {_change(change)}", ""]


def _change(change: RowChange) -> str:
    return f"{change.provider} {change.resource_class}: {change.before} -> {change.after}"


def _summary(report: HealReport) -> Iterator[str]:
    outcomes = Counter(finding.outcome for finding in report.findings)
    left = Counter(each.standing for each in report.findings if each.outcome == "left")
    is_undo = any(finding.kind == "undo" for finding in report.findings)
    counts = {
        "to restore" if is_undo else "to repair": outcomes["planned"],
        "restored" if is_undo else "repaired": outcomes["done"],
        "refused": outcomes["refused"],
        "not restored" if is_undo else "left as drift": left["drift"],
        "with incomplete evidence": left["incomplete"],
        "accepted": sum(each.accepted for each in report.findings),
    }
    tally = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    tally = tally or ("nothing to restore" if is_undo else "no drift")
    checked = f"{_counted(report.consumers, 'consumer')} on {_counted(report.hosts, 'host')}"
    yield f"{f'Run {report.run}' if report.applied else 'Preview'}: {checked}; {tally}."


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
