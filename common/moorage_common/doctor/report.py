"""Wording and printing the results of checks."""

import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence

from moorage_common.printing import json_text, printable
from moorage_common.wire.doctor import CheckStatus, DoctorCheck, DoctorReport

EXIT_STATUS: dict[CheckStatus, int] = {"ok": 0, "warning": 3, "failed": 4}


def ok(name: str, detail: str) -> DoctorCheck:
    return DoctorCheck(name, "ok", detail)


def warning(name: str, detail: object, fix: str | None = None) -> DoctorCheck:
    return DoctorCheck(name, "warning", str(detail), fix)


def failed(name: str, detail: object, fix: str | None = None) -> DoctorCheck:
    return DoctorCheck(name, "failed", str(detail), fix)


def show_checks(checks: Sequence[DoctorCheck], as_json: bool) -> int:
    """Print them, and return the exit status that they call for."""
    worst = max((each.status for each in checks), key=EXIT_STATUS.__getitem__)
    print(json_text(DoctorReport(worst, tuple(checks))) if as_json else _text(checks), flush=True)
    return EXIT_STATUS[worst]


def _text(checks: Sequence[DoctorCheck]) -> str:
    width = max(len(each.name) for each in checks)
    margin, lines, role = " " * (width + 11), list[str](), None
    for check in checks:
        if check.role != role:
            lines += [""] * bool(lines) + [f"This {(role := check.role)}:"]
        status = "FAILED" if check.status == "failed" else check.status
        said = [*check.detail.split("\n"), *([f"Fix: {check.fix}"] if check.fix else [])]
        first, *rest = (part for each in said for part in _wrapped(printable(each), len(margin)))
        lines += [f"{status:<9}{check.name:<{width}}  {first}", *(margin + each for each in rest)]
    tally = Counter(each.status for each in checks)
    summary = f"{tally['ok']} ok, {tally['warning']} with a warning, {tally['failed']} failed."
    return "\n".join([*lines, "", f"{summary} Nothing was changed."])


def _wrapped(text: str, margin: int) -> list[str]:
    """Only on a terminal, so that grep finds whole lines."""
    if not sys.stdout.isatty():
        return [text]
    width = max(30, shutil.get_terminal_size().columns - margin)
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False) or [""]
