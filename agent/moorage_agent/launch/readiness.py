"""Whether this host can build guests, so that its operator hears of it before a tenant does."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import fromstring

from msgspec import structs

from moorage_agent.deadline import Call, OneAtATime
from moorage_agent.discovery.facts import Facts
from moorage_agent.gaps import Unreadable, printable, sentences
from moorage_agent.launch.attachments import has_open_vswitch
from moorage_agent.launch.autostart import autostart_warnings, libvirt_guests_warnings
from moorage_agent.launch.failures import NotHere
from moorage_agent.launch.firmware import firmware_offered
from moorage_agent.launch.platform import NO_KVM, choose_platform
from moorage_agent.launch.storage import launch_directory
from moorage_agent.settings import Settings
from moorage_agent.virt.control import Control, Denied, VirtError
from moorage_common.durations import parse_duration
from moorage_common.wire.base import LONGEST_SENTENCE
from moorage_common.wire.builds import OPEN_VSWITCH
from moorage_common.wire.tree import HostTree, WantedProvider

_FRESH_SECONDS = 10.0
_RESTART_SECONDS = 20.0
"""libvirt may be away for this long before the host stops taking builds."""
_BRIEF_WAIT_SECONDS = 0.2
_STORAGE_SECONDS = 10.0
_VENDOR_VFIO_SINCE = 9_007_000


class _Libvirt(NamedTuple):
    problem: str | None = None
    version: int | None = None
    qemu_user: int = 0
    warnings: tuple[str, ...] = ()
    abilities: tuple[str, ...] = ()


class Readiness:
    def __init__(
        self, settings: Settings, state_dir: Path, changed: Callable[[], None] | None
    ) -> None:
        """Only the first scan waits for libvirt. A later answer that is news calls `changed`."""
        self._settings = settings
        self._directory = launch_directory(settings, state_dir)
        self._changed = changed
        self._timeout = parse_duration(settings.config.libvirt.timeout)
        self._control = Control(settings.libvirt_uri or "", self._timeout)
        self._storage: OneAtATime[None] = OneAtATime("its filesystem")
        self._call: Call[_Libvirt] | None = None
        self._known: _Libvirt | None = None
        self._is_late = False
        self._fresh_until = 0.0
        self._away_since: float | None = None

    def close(self) -> None:
        Call("closing libvirt", self._control.close).start().finished(_BRIEF_WAIT_SECONDS)

    def review(self, tree: HostTree, facts: Facts, listed: bool) -> tuple[HostTree, list[str]]:
        """The tree with its `cannot_build`, and warnings. `listed`: libvirt has just answered."""
        libvirt = self._libvirt(listed)
        problems = (libvirt.problem, _qemu_img_problem(), self._storage_problem(libvirt.qemu_user))
        why = printable("; ".join(filter(None, problems)), LONGEST_SENTENCE) or None
        notes = [f"this host cannot build guests: {why}"] if why else []
        switches = [OPEN_VSWITCH] if has_open_vswitch() else []
        providers = []
        for provider in tree.providers:
            if not provider.cannot_build and (old := _too_old(libvirt.version, provider, facts)):
                notes.append(f"no guest can be built on {provider.key}: {old}")
                provider = structs.replace(provider, cannot_build=old)
            providers.append(provider)
        tree = structs.replace(
            tree,
            providers=tuple(providers),
            notes=sentences([*notes, *tree.notes]) if notes else tree.notes,
            cannot_build=why,
            abilities=(*tree.abilities, *libvirt.abilities, *switches),
        )
        return tree, [*libvirt.warnings, *libvirt_guests_warnings(self._settings.sysfs)]

    def _libvirt(self, listed: bool) -> _Libvirt:
        try:
            if not listed:
                raise Unreadable(f"libvirt at {self._settings.libvirt_uri} does not answer")
            self._known = self._answer()
        except Unreadable as error:
            self._fresh_until = 0
            self._away_since = self._away_since or time.monotonic()
            if self._known is None or time.monotonic() - self._away_since > _RESTART_SECONDS:
                problem = f"{error}; start libvirt, and let the agent's user write to it"
                self._known = (self._known or _Libvirt())._replace(problem=problem)
        return self._known

    def _answer(self) -> _Libvirt:
        if self._call is None:
            if self._known and time.monotonic() < self._fresh_until:
                return self._known
            self._is_late = False
            self._call = Call("libvirt, asked what it can run,", self._ask).start()
        call = self._call
        if self._known and not call.finished(_BRIEF_WAIT_SECONDS):
            self._is_late = True
            if call.silence() < self._timeout:
                return self._known
        try:
            answer = call.result(self._timeout)
        finally:
            self._is_late = True
            self._call = None if call.finished() else call
        self._away_since = None
        self._fresh_until = 0 if answer.problem else time.monotonic() + _FRESH_SECONDS
        return answer

    def _ask(self) -> _Libvirt:
        try:
            answer = _examine(self._control, self._settings)
        except VirtError as error:
            raise Unreadable(str(error)) from None
        if self._is_late and self._changed and answer != self._known:
            self._changed()
        return answer

    def _storage_problem(self, qemu_user: int) -> str | None:
        try:
            self._storage.run(lambda: _check_usable(self._directory, qemu_user), _STORAGE_SECONDS)
        except Unreadable as error:
            return (
                f"the launch directory {self._directory} cannot be used, as {error}; "
                "mend that, or set launch.directory"
            )
        return None


def _examine(control: Control, settings: Settings) -> _Libvirt:
    wanted, capabilities = settings.config.launch.virt_type, control.capabilities()
    problem, warnings, abilities = None, autostart_warnings(control), tuple[str, ...]()
    try:
        control.check_writable()
        on = choose_platform(capabilities, wanted)
        if on.machine:
            offered = control.domain_capabilities(on.architecture, on.virt_type, on.machine)
            abilities = firmware_offered(offered)
        if (wanted, on.virt_type) == ("auto", "qemu"):
            warnings.append(f"guests run in slow software emulation, as {NO_KVM}")
    except NotHere as error:
        problem = str(error)
    except Denied:
        problem = (
            f"libvirt at {settings.libvirt_uri} is read-only for the agent; "
            "give it the read-write socket, as the drop-in launch.conf does"
        )
    label = fromstring(capabilities).findtext("host/secmodel[model='dac']/baselabel", "")
    user = label.partition(":")[0].removeprefix("+")
    qemu_user = int(user) if user.isdigit() else 0
    return _Libvirt(problem, control.version(), qemu_user, (*warnings,), abilities)


def _qemu_img_problem() -> str | None:
    if shutil.which("qemu-img"):
        return None
    return "qemu-img is not on the agent's PATH; install qemu-utils or qemu-img"


def _check_usable(directory: Path, qemu_user: int) -> None:
    """It changes nothing: the first build makes what is missing."""
    try:
        for wanted in (directory / "guests", directory / "images"):
            existing = [each for each in (wanted, *wanted.parents) if os.path.lexists(each)]
            nearest = existing[0]
            if not nearest.is_dir():
                raise Unreadable(f"{nearest} is not a directory")
            if (usage := os.statvfs(nearest)).f_flag & os.ST_RDONLY:
                raise Unreadable(f"{nearest} is read-only (under systemd, see ReadWritePaths)")
            if not os.access(nearest, os.W_OK | os.X_OK, effective_ids=True):
                raise Unreadable(f"the agent's user may not write to {nearest}")
            if usage.f_blocks and not usage.f_bavail:
                raise Unreadable(f"the filesystem of {nearest} is full")
            if closed := next((each for each in existing if _shuts_out(qemu_user, each)), None):
                raise Unreadable(f"QEMU's user, {qemu_user}, may not enter {closed}")
    except OSError as error:
        raise Unreadable(f"{error.filename} cannot be read: {error.strerror}") from None


def _shuts_out(user: int, directory: Path) -> bool:
    """Only if that is certain: with a group bit, a group or an ACL may let it in."""
    status = directory.stat()
    return user not in (0, status.st_uid) and not status.st_mode & 0o011


def _too_old(version: int | None, provider: WantedProvider, facts: Facts) -> str | None:
    """An older libvirt passes through only what is bound to vfio-pci itself."""
    if version is None or version >= _VENDOR_VFIO_SINCE or "VGPU" not in provider.inventories:
        return None
    vfs = (facts.functions[each].mediation for each in provider.functions.keys() & facts.functions)
    if not any(vf.current_type or any(not kind.is_mdev for kind in vf.types) for vf in vfs):
        return None
    return (
        "its vGPUs stay with the vendor's VFIO driver, which needs libvirt 9.7, and this is "
        f"{version // 10**6}.{version // 1000 % 1000}; upgrade libvirt"
    )
