"""`moorage-agent doctor`: whether this host can report, build and move guests."""

import os
import pwd
import re
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from moorage_agent.credential import Credential
from moorage_agent.gaps import Unreadable
from moorage_agent.identity import STATE_FILE, stored_host_id
from moorage_agent.scan import HostScan, Scanner
from moorage_agent.settings import Settings
from moorage_agent.tree.obstacles import NO_IOMMU
from moorage_common.client import Client
from moorage_common.config import read_text
from moorage_common.doctor.reaching import check_reconcilers
from moorage_common.doctor.report import failed, ok, warning
from moorage_common.doctor.service import check_unit, unit_properties
from moorage_common.durations import parse_duration
from moorage_common.errors import ApiError, MoorageError
from moorage_common.files import secret_in
from moorage_common.local import SYSTEM_CONFIG_DIR, find_endpoint, given_token
from moorage_common.printing import abridged, printable
from moorage_common.wire.doctor import DoctorCheck
from moorage_common.wire.enrolment import JOIN_PREFIX
from moorage_common.wire.tokens import Identity

SERVICE_CONFIG = SYSTEM_CONFIG_DIR / "agent.toml"
SERVICE_STATE_DIR = Path("/var/lib/moorage-agent")

_UNIT = "moorage-agent"
_ASSIGNMENT = re.compile(r"""^[ \t]*(\w+)[ \t]*=[ \t]*(["']?)(.*?)\2[ \t]*$""", re.MULTILINE)
_AS_ROOT = "run this as root"
_MOST_NAMED = 5


def use_service_environment() -> None:
    """The service does not see this shell's variables, so neither may its checks."""
    for name in [each for each in os.environ if each.startswith("MOORAGE_")]:
        if name != "MOORAGE_DEBUG":
            del os.environ[name]
    if (file := SERVICE_CONFIG.with_name("agent.env")).exists():
        os.environ |= {name: value for name, _, value in _ASSIGNMENT.findall(read_text(file))}
    if not given_token() and os.access(join := SERVICE_CONFIG.with_name("join.token"), os.R_OK):
        os.environ["MOORAGE_TOKEN"] = printable(secret_in(join.read_bytes()))


def check_host(
    load: Callable[[], Settings], config: Path | None, url: str | None, state_dir: Path
) -> Iterator[DoctorCheck]:
    unit = unit_properties(_UNIT) if config == SERVICE_CONFIG else None
    if unit is not None:
        yield check_unit(_UNIT, "agent", unit)
    try:
        settings = load()
        with Scanner(settings, state_dir, remembers=False) as scanner:
            scan = scanner.scan()
    except MoorageError as error:
        yield failed("configuration", error, "correct that; libvirt and the hardware are unchecked")
    else:
        yield ok("configuration", f"{config or 'the defaults'}; this host is {settings.name}")
        yield from _scan_checks(settings, scan)
        yield from _building(settings, scan, state_dir, unit or {})
        yield from _migration(settings, scan)
        yield from (warning("scan", each) for each in scan.warnings)
    yield _state(state_dir, unit or {})
    if serving := (yield from check_reconcilers(url)):
        yield _credential(serving, state_dir)


def _scan_checks(settings: Settings, scan: HostScan) -> Iterator[DoctorCheck]:
    gaps = dict(scan.incomplete)
    if reasons := gaps.pop("domains", None):
        fix = "start libvirt, and let the agent's user read its socket"
        report = failed if settings.libvirt_uri else warning
        yield report("libvirt", "\n".join(reasons), fix if settings.libvirt_uri else None)
        gaps = {k: left for k, v in gaps.items() if (left := tuple(set(v) - set(reasons)))}
    else:
        yield ok("libvirt", f"{settings.libvirt_uri} lists {len(scan.domains.domains)} domains")
    for source, why in gaps.items():
        fix = "make that readable; until then the reconciler keeps what it last heard"
        yield failed("storage" if source == "storage" else "hardware", "\n".join(why), fix)
    cards = [each for each in scan.tree.providers if each.address]
    if not gaps:
        yield ok("hardware", f"all of it could be read; {len(cards)} cards are listed")
    if lacking := [each.key for each in cards if NO_IOMMU in (each.cannot_build or "")]:
        detail, _, fix = NO_IOMMU.partition("; ")
        yield failed("IOMMU", f"no guest can have {abridged(lacking, _MOST_NAMED)}: {detail}", fix)
    elif groups := {each.iommu_group for each in scan.facts.functions.values()} - {None}:
        yield ok("IOMMU", f"it is on, with {len(groups)} groups")
    elif "pci" not in gaps:
        yield ok("IOMMU", "it is off, and no card on offer needs it")
    for card in cards:
        if card.cannot_build and card.key not in lacking:
            yield warning("devices", f"no guest can have {card.key}: {card.cannot_build}")


def _building(
    settings: Settings, scan: HostScan, state_dir: Path, unit: dict[str, str]
) -> Iterator[DoctorCheck]:
    if settings.takes_orders and unit.get("User", "root") not in ("root", ""):
        detail = f"it is set to act on guests, but the service runs as {unit['User']}"
        yield failed("building", detail, f"moorage install agent --launch, then restart {_UNIT}")
    elif not settings.config.launch.enabled:
        yield ok("building", "it builds no guests, as launch.enabled is not set")
    elif scan.tree.cannot_build:
        yield failed("building", scan.tree.cannot_build)
    else:
        from moorage_agent.launch.storage import launch_directory

        directory = launch_directory(settings, state_dir)
        writable = [
            state_dir,
            *(Path(e.lstrip("-+")) for e in unit.get("ReadWritePaths", "").split()),
        ]
        if unit and not any(directory.resolve().is_relative_to(e.resolve()) for e in writable):
            fix = f"add ReadWritePaths={directory} to the drop-in launch.conf, and restart {_UNIT}"
            yield failed("building", f"the service's sandbox makes {directory} read-only", fix)
        else:
            yield ok("building", f"it can build, with guests and images in {directory}")


def _migration(settings: Settings, scan: HostScan) -> Iterator[DoctorCheck]:
    if (config := settings.config.migration) is None:
        yield ok("migration", "no guest moves to or from it, as there is no [migration]")
        return
    if (support := scan.tree.migration) is None:
        yield failed("migration", "libvirt cannot say what this host offers", "mend libvirt first")
        return
    problems = list(_endpoint_problems(settings, config.uri, config.address))
    yield from problems
    if not problems:
        stream = "encrypted" if config.encrypts else "unencrypted"
        networks = abridged(support.networks, _MOST_NAMED) or "no network"
        yield ok("migration", f"{config.uri} answers; streams are {stream}; it offers {networks}")
    held = Counter(e.obstacle for e in scan.domains.profiles for _ in e.guests if e.obstacle)
    if held:
        counts = ", ".join(f"{count} ({obstacle})" for obstacle, count in held.items())
        fix = f"`moorage hosts drain {settings.name}` names them, and says what each needs"
        yield warning("migration", f"some guests cannot move as they are: {counts}", fix)


def _endpoint_problems(settings: Settings, uri: str, address: str | None) -> Iterator[DoctorCheck]:
    from moorage_agent.virt.control import Control, VirtError

    libvirt = Control(uri, parse_duration(settings.config.libvirt.timeout))
    try:
        libvirt.version()
    except (VirtError, Unreadable) as error:
        fix = (
            "let libvirt listen there, as `systemctl enable --now libvirtd-tls.socket` does for TLS"
        )
        yield warning("migration", f"this host cannot reach its own migration.uri: {error}", fix)
    finally:
        libvirt.close()
    if address:
        try:
            with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
                probe.bind((address, 0))
        except OSError:
            detail = f"migration.address is {address}, which this host does not have"
            yield failed("migration", detail, "give one of its own addresses")


def _state(state_dir: Path, unit: dict[str, str]) -> DoctorCheck:
    file = state_dir / STATE_FILE
    try:
        nearest = next(each for each in (state_dir, *state_dir.parents) if each.exists())
        if not nearest.is_dir():
            return failed("state", f"{nearest} is not a directory", "give another --state-dir")
        if not os.access(nearest, os.W_OK | os.X_OK):
            return failed("state", f"{nearest} cannot be written to", f"mend that, or {_AS_ROOT}")
        if not (file.exists() or file.is_symlink()):
            return warning("state", f"no agent has run on {state_dir} yet", "start the agent")
        host_id = stored_host_id(file)
        if (user := unit.get("User")) not in (None, "", "root"):
            own = pwd.getpwnam(user).pw_uid
            if foreign := [e.name for e in state_dir.iterdir() if e.lstat().st_uid != own]:
                detail = f"{user} does not own {abridged(foreign, _MOST_NAMED)} in {state_dir}"
                return failed("state", detail, f"chown -R {user}: {state_dir}")
        if not os.statvfs(state_dir).f_bavail:
            return failed("state", f"the filesystem of {state_dir} is full", "make room there")
    except KeyError:
        return failed("state", f"there is no user {unit['User']}", "moorage install agent")
    except OSError as error:
        return failed("state", f"{error.filename}: {error.strerror}", f"mend that, or {_AS_ROOT}")
    except MoorageError as error:
        return failed("state", error)
    return ok("state", f"{state_dir} holds the host ID {host_id}")


def _credential(url: str, state_dir: Path) -> DoctorCheck:
    """In the order in which the agent tries them. A join token is not spent."""
    given = given_token()
    join = given if given and given.startswith(JOIN_PREFIX) else None
    try:
        stored = [given] if given and not join else Credential(url, state_dir).stored()
        secrets = [*stored, join] if stored or join else [find_endpoint(url, None).token]
        for secret in filter(None, secrets):
            if (identity := _identity(url, secret)) is None:
                continue
            if secret == join:
                return warning("credential", "it has a join token to enrol with", "start the agent")
            return ok("credential", f"the reconciler accepts it as {identity.principal}")
    except OSError as error:
        return failed("credential", f"{error.filename}: {error.strerror}", _AS_ROOT)
    except MoorageError as error:
        return failed("credential", error)
    detail = "the reconciler refuses it" if any(secrets) else "it has none, and no join token"
    fix = (
        "put a token from `moorage token join --host NAME` in MOORAGE_TOKEN, or for the service in "
        f"{SERVICE_CONFIG.with_name('join.token')}, and restart the agent"
    )
    return failed("credential", detail, fix)


def _identity(url: str, secret: str) -> Identity | None:
    try:
        with Client(url, secret) as client:
            return client.call("GET", "/v1/whoami", Identity)
    except ApiError as error:
        if error.status != 401:
            raise
    return None
