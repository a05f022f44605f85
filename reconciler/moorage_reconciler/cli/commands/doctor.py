"""`moorage doctor`."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
import typer
from msgspec.structs import replace

from moorage_common.doctor.reaching import check_reconcilers
from moorage_common.doctor.report import failed, show_checks
from moorage_common.errors import MoorageError
from moorage_common.local import SYSTEM_CONFIG_DIR, find_endpoint
from moorage_common.wire.doctor import DoctorCheck, DoctorReport, MachineRole
from moorage_reconciler.cli.commands.db import SERVICE_CONFIG, DatabaseOptions
from moorage_reconciler.cli.commands.serve import DATABASE
from moorage_reconciler.cli.declaring import argument, command, option
from moorage_reconciler.cli.doctor.control_node import check_control_node
from moorage_reconciler.cli.doctor.fleet import check_fleet
from moorage_reconciler.cli.remote import Remote

_INSTALLED: dict[MachineRole, Path] = {
    "reconciler": SERVICE_CONFIG,
    "host": SYSTEM_CONFIG_DIR / "agent.toml",
}


@command(
    "moorage doctor",
    "moorage doctor host --config agent.toml",
    "moorage doctor reconciler --url https://control.example:8778",
)
def doctor(
    remote: Remote,
    role: MachineRole | None = argument(
        "[host|reconciler]", "Default: each that is installed here, or else reconciler.", None
    ),
    config: Path | None = option("FILE", "agent.toml or reconciler.toml. Default: the service's."),
    state_dir: Path | None = option("DIR", "The agent's or the reconciler's."),
    database: str | None = DATABASE,
) -> None:
    """Check this hypervisor or control node, and say how to fix what is wrong.

    It changes nothing. The exit status is 3 for warnings, and 4 if a check failed.
    """
    if role is None and (config or state_dir):
        raise typer.BadParameter("say whose that is: `moorage doctor host` or `reconciler`")
    if role == "host" and database:
        raise typer.BadParameter("--database is for a reconciler")
    role = role or ("reconciler" if database else None)
    roles = [role] if role else [each for each, file in _INSTALLED.items() if file.exists()]
    checks: list[DoctorCheck] = []
    if "reconciler" in roles or not roles:
        found = _reconciler_checks(remote.url, DatabaseOptions(database, state_dir, config))
        checks += (replace(each, role="reconciler") for each in found)
    if "host" in roles:
        checks += _host_checks(remote, config, state_dir)
    raise typer.Exit(show_checks(checks, remote.as_json))


def _reconciler_checks(url: str | None, where: DatabaseOptions) -> Iterator[DoctorCheck]:
    url = url or os.environ.get("MOORAGE_URL")
    is_named = where != DatabaseOptions(None, None, None)
    if not is_named and SERVICE_CONFIG.exists():
        where.config = SERVICE_CONFIG
    if where.config or is_named or not url:
        yield from check_control_node(where)
    if not url and ((endpoint := find_endpoint(None, None)).is_local or endpoint.token):
        url = endpoint.url
    if not url:
        fix = "start it; if it runs already, run this as root or give --url"
        yield failed("reconciler", "none was found running on this machine", fix)
    elif serving := (yield from check_reconcilers(url)):
        yield from check_fleet(serving)


def _host_checks(
    remote: Remote, config: Path | None, state_dir: Path | None
) -> tuple[DoctorCheck, ...]:
    given = {"url": remote.url, "ca-file": remote.ca_file, "config": config, "state-dir": state_dir}
    command = [sys.executable, "-P", "-m", "moorage_agent", "doctor", "--json"]
    command += [f"--{name}={value}" for name, value in given.items() if value]
    command += ["--allow-plain-http"] * remote.allow_plain_http
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    try:
        return msgspec.json.decode(done.stdout, type=DoctorReport).checks
    except msgspec.DecodeError:
        raise MoorageError(done.stderr.decode(errors="replace").strip()) from None
