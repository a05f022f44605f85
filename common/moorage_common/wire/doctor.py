"""What `doctor --json` prints."""

from typing import Literal

from moorage_common.wire.base import Wire

CheckStatus = Literal["ok", "warning", "failed"]
MachineRole = Literal["host", "reconciler"]


class DoctorCheck(Wire, frozen=True):
    name: str
    status: CheckStatus
    detail: str
    fix: str | None = None
    """None if it is ok, or if `detail` says what to do."""
    role: MachineRole = "host"


class DoctorReport(Wire, frozen=True):
    status: CheckStatus
    """The worst among the checks."""
    checks: tuple[DoctorCheck, ...]
