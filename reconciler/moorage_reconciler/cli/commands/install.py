"""`moorage install`."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Literal

import typer

import moorage_reconciler
from moorage_common.errors import MoorageError
from moorage_reconciler.cli.declaring import command, flag, option
from moorage_reconciler.cli.output.text import say

_SHIPPED_BIN = "/usr/local/bin/"
_UNITS = "etc/systemd/system"
_CONFIG = "etc/moorage"
_FILES = {
    "reconciler": {
        "moorage.service": f"{_UNITS}/moorage.service",
        "moorage-heal.service": f"{_UNITS}/moorage-heal.service",
        "moorage-heal.timer": f"{_UNITS}/moorage-heal.timer",
        "moorage.sysusers": "etc/sysusers.d/moorage.conf",
        "reconciler.toml": f"{_CONFIG}/reconciler.toml",
        "heal.env": f"{_CONFIG}/heal.env",
        "alerts.yml": f"{_CONFIG}/alerts.yml",
        "dashboard.json": f"{_CONFIG}/dashboard.json",
    },
    "agent": {
        "moorage-agent.service": f"{_UNITS}/moorage-agent.service",
        "moorage-agent.sysusers": "etc/sysusers.d/moorage-agent.conf",
        "agent.toml": f"{_CONFIG}/agent.toml",
        "agent.env": f"{_CONFIG}/agent.env",
    },
}
_LAUNCH = {"launch.conf": f"{_UNITS}/moorage-agent.service.d/launch.conf"}
_SERVICES = {"reconciler": "moorage", "agent": "moorage-agent"}


@command("moorage install reconciler", "moorage install agent --launch")
def install(
    role: Literal["reconciler", "agent"] = typer.Argument(help="Whose units to install."),
    launch: bool = flag("--launch", "Grant the agent what building guests needs."),
    root: Path = option("DIR", "Write under here, and leave systemd alone.", Path("/")),
) -> None:
    """Install systemd units, a user and example configuration. It starts nothing.

    Run it again after an upgrade: it replaces the units and keeps the configuration.
    """
    if launch and role != "agent":
        raise typer.BadParameter("--launch is for the agent")
    live = root == Path("/")
    programs = _programs(live)
    for source, target in (_FILES[role] | (_LAUNCH if launch else {})).items():
        path = root / target
        if path.exists() and (target.startswith(_CONFIG) or source in _LAUNCH):
            say(f"kept  {path}")
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text((_shipped() / source).read_text().replace(_SHIPPED_BIN, f"{programs}/"))
        path.chmod(0o644)
        say(f"wrote {path}")
    if live:
        _tell_systemd()
        say(f"Edit /{_CONFIG}, then run: systemctl enable --now {_SERVICES[role]}")


def _shipped() -> Path:
    package = Path(moorage_reconciler.__file__).parent
    return package / "systemd" if (package / "systemd").is_dir() else package.parents[1] / "systemd"


def _programs(live: bool) -> str:
    directory = sysconfig.get_path("scripts")
    hidden = ("/home/", "/root/", "/tmp/", "/var/tmp/")
    needed = (directory, str(Path(directory, "python").resolve()), __file__)
    if live and (unseen := [each for each in needed if each.startswith(hidden)]):
        raise MoorageError(
            f"the services' sandbox hides {unseen[0]}; install Moorage under /opt/moorage, "
            "with the system's Python"
        )
    if not re.fullmatch(r"[\w./+-]+", directory):
        raise MoorageError(f"{directory} has characters that a unit file would misread")
    return directory


def _tell_systemd() -> None:
    for words in (["systemd-sysusers"], ["systemctl", "daemon-reload"]):
        if not shutil.which(words[0]):
            raise MoorageError(f"{words[0]} is missing; this machine needs the package systemd")
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        if done.returncode:
            raise MoorageError(f"{' '.join(words)} failed: {done.stderr.strip()}")
