"""What systemd says of one of our units."""

import subprocess

from moorage_common.doctor.report import failed, ok, warning
from moorage_common.wire.doctor import DoctorCheck

_PROPERTIES = "LoadState,ActiveState,UnitFileState,StatusText,User,ReadWritePaths"


def unit_properties(unit: str) -> dict[str, str]:
    """Empty where systemd does not run, as in a container."""
    command = ["systemctl", "show", f"--property={_PROPERTIES}", unit]
    try:
        shown = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return {}
    return dict(line.partition("=")[::2] for line in shown.stdout.splitlines())


def check_unit(unit: str, role: str, properties: dict[str, str]) -> DoctorCheck:
    start = f"systemctl enable --now {unit}"
    if not properties:
        return warning("service", "systemd cannot be asked", f"see to it yourself that {unit} runs")
    if properties["LoadState"] != "loaded":
        detail = f"{unit}.service is {properties['LoadState']}"
        return failed("service", detail, f"moorage install {role}, then {start}")
    if (state := properties["ActiveState"]) != "active":
        return failed("service", f"{unit} is {state}", f"{start}; `journalctl -u {unit}` says why")
    if properties["UnitFileState"] != "enabled":
        return warning("service", f"{unit} runs, but will not after a reboot", start)
    return ok("service", ": ".join(filter(None, [f"{unit} runs", properties.get("StatusText")])))
