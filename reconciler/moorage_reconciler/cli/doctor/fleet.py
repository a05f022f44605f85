"""What a running reconciler says of its hosts and its books."""

from collections import Counter
from collections.abc import Callable, Iterator

from moorage_common.client import Client
from moorage_common.doctor.report import failed, ok, warning
from moorage_common.errors import ApiError, MoorageError
from moorage_common.printing import abridged
from moorage_common.wire.doctor import DoctorCheck
from moorage_common.wire.heal import HealReport, HealRequest
from moorage_common.wire.hosts import HostList, HostView
from moorage_reconciler.cli.remote import patiently

_MOST_NAMED = 5
_LONGEST_WAIT_SECONDS = 300.0
_THERE = "run `moorage doctor` there"
_SEE_WHY = "`moorage hosts show HOST` says why"
_TROUBLES: dict[str, tuple[Callable[[HostView], object], str]] = {
    "not reporting": (
        lambda host: host.freshness != "fresh",
        f"{_THERE}; if one is dead, `moorage hosts evacuate HOST`",
    ),
    "partly unreadable": (lambda host: host.incomplete, _THERE),
    "unable to build": (lambda host: host.cannot_build, _THERE),
    "reshape blocked": (lambda host: host.blocked, _SEE_WHY),
    "over capacity": (lambda host: host.over_capacity, _SEE_WHY),
    "allocated hardware has vanished": (lambda host: host.vanished, _SEE_WHY),
}


def check_fleet(url: str) -> Iterator[DoctorCheck]:
    try:
        with Client(url) as client:
            slowly = _LONGEST_WAIT_SECONDS
            found = patiently(lambda: client.call("GET", "/v1/hosts", HostList, timeout=slowly))
            yield from _hosts(found)
            preview = HealRequest()
            yield _drift(
                patiently(
                    lambda: client.call(
                        "POST", "/v1/heal", HealReport, body=preview, timeout=slowly
                    )
                )
            )
    except MoorageError as error:
        if isinstance(error, ApiError) and error.status in (401, 403):
            fix = "run this as root on the control node, or set MOORAGE_TOKEN to an administrator's"
            yield warning("hosts", f"they are unchecked: {error}", fix)
        else:
            yield failed("hosts", error, "`journalctl -u moorage` may say more")


def _hosts(found: HostList) -> Iterator[DoctorCheck]:
    problems = []
    if clashes := [each.message for each in found.clashes]:
        problems.append(failed("hosts", abridged(clashes, _MOST_NAMED, "\n")))
    for trouble, (has_it, fix) in _TROUBLES.items():
        if names := [each.name for each in found.hosts if has_it(each)]:
            problems.append(warning("hosts", f"{trouble}: {abridged(names, _MOST_NAMED)}", fix))
    versions = Counter(each.agent_version for each in found.hosts if each.agent_version)
    agents = ", ".join(f"{count} with agent {version}" for version, count in versions.items())
    yield from problems or [ok("hosts", f"all report: {agents}" if agents else "there are none")]


def _drift(report: HealReport) -> DoctorCheck:
    if report.standing == "ok":
        return ok("drift", f"none, among {report.consumers} consumers")
    kinds = Counter(each.kind for each in report.findings if each.standing != "ok")
    detail = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
    return warning("drift", detail, "`moorage heal` shows each finding, and what it would do")
