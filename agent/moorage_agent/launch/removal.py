"""What goes with a guest, file by file: only what was made for it, and that nothing else uses."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import fromstring

from moorage_agent.launch.disk_users import DiskUsers
from moorage_agent.launch.files import file_id, is_locked, is_plain_file
from moorage_agent.launch.records import AttemptRecord
from moorage_agent.launch.storage import (
    CONSOLE,
    DISK,
    EVACUATED,
    HALTING,
    HAS_SECRETS,
    NVRAM,
    PARTIAL,
    SEED_ISO,
    STARTED,
    VOLUME_IDS,
    files_around,
    files_below,
)
from moorage_agent.virt.control import Control, FoundDomain
from moorage_common.files import sync_directory

_SMALL_FILES = (PARTIAL, STARTED, NVRAM, HALTING, SEED_ISO, VOLUME_IDS, HAS_SECRETS, EVACUATED)
_MADE = re.compile("|".join([rf"{re.escape(CONSOLE)}(\.[0-9]+)?", *map(re.escape, _SMALL_FILES)]))
"""Beside the disk. virtlogd numbers the older parts of a log."""
_NOT_MADE = "Moorage did not make it"


class FilesToKeep(NamedTuple):
    kept: dict[str, str]
    """Why, by path."""
    keep_nvram: bool = False
    keep_tpm: bool = False


def plan_removal(control: Control, record: AttemptRecord, own: FoundDomain | None) -> FilesToKeep:
    """Made while the attempt's domain still exists, as only that knows its snapshots."""
    directory = Path(record.directory)
    files = sorted(directory.iterdir()) if directory.is_dir() else []
    kept = {str(each): why for each in files if (why := _why_not_ours(each, record))}
    ours = [each for each in files if str(each) not in kept]
    # A download that failed is reported even while libvirt is away.
    if own is None and all(each.name == PARTIAL for each in ours):
        return FilesToKeep(kept)
    users = _users(control, directory, record.instance if own else None)
    for file in ours:
        if user := users.of(str(file)) or users.of(str(directory)):
            kept[str(file)] = f"{user} uses it"
        elif file.name == DISK and users.doubt:
            kept[str(file)] = f"it may be in use, as {users.doubt}"
    if own is None:
        return FilesToKeep(kept)
    nvram, tpm = dict(_kept_nvram(own, directory, users)), dict(_kept_tpm(own))
    return FilesToKeep(kept | nvram | tpm, bool(nvram), bool(tpm))


def remove_files(record: AttemptRecord) -> dict[str, str]:
    """All of ours but `record.kept`, once the domain is gone. Returns what else had to stay.

    After a move on shared storage, the other host has the disk open under a name of its own.
    """
    directory, busy = Path(record.directory), {}
    if not directory.is_dir():
        return {}
    has_linked = record.move or record.taken_from
    for file in list(directory.iterdir()):
        if str(file) in record.kept:
            continue
        if why := _why_not_ours(file, record):
            busy[str(file)] = why
        elif is_locked(file) and not (has_linked and file.stat().st_nlink > 1):
            busy[str(file)] = "a process has it open, here or on a host that shares the directory"
        else:
            file.unlink(missing_ok=True)
    with contextlib.suppress(FileNotFoundError):  # A host that shares the directory came first.
        if directory.is_symlink() or any(directory.iterdir()):
            sync_directory(directory)
        else:
            directory.rmdir()
            sync_directory(directory.parent)
    return busy


def _why_not_ours(file: Path, record: AttemptRecord) -> str | None:
    """A record that is older or was lost knows the disk only by its name."""
    if not ((file.name == DISK or _MADE.fullmatch(file.name)) and is_plain_file(file)):
        return _NOT_MADE
    if file.name == DISK and record.disk and not record.disk.is_same(file_id(file)):
        return "it is not the file that Moorage made"
    return None


def _users(control: Control, directory: Path, leaving: str | None) -> DiskUsers:
    users, descriptions = DiskUsers(control), control.descriptions()
    users.add_domains(each for each in descriptions if each.uuid != leaving)
    users.add_disks_of((each for each in descriptions if each.uuid == leaving), directory / DISK)
    guests = directory.parent
    for file in files_below(directory) if directory.is_dir() else ():
        if file.name != DISK and not _MADE.fullmatch(file.name):
            users.add_overlay(file, must=True)
    with contextlib.suppress(OSError):
        for folder in guests.iterdir():
            with contextlib.suppress(OSError):  # Other guests come and go meanwhile.
                for file in files_below(folder) if folder.is_dir() else [folder]:
                    users.add_overlay(file, must=False)
    for file in files_around(guests):
        users.add_overlay(file, must=False)
    return users


def _kept_nvram(own: FoundDomain, directory: Path, users: DiskUsers) -> Iterator[tuple[str, str]]:
    """The one that libvirt made for this domain goes with it."""
    domain = fromstring(own.xml)
    for nvram in domain.iterfind("os/nvram"):
        named = (value for each in nvram.iterfind("source") for value in each.attrib.values())
        if not (where := (nvram.text or "").strip() or next(named, "")):
            continue
        path = Path(where)
        is_default = (path.parent.name, path.stem) == ("nvram", f"{domain.findtext('name')}_VARS")
        if not (is_default or path == directory / NVRAM):
            yield where, _NOT_MADE
        elif user := users.of(where):
            yield where, f"{user} uses it"
        elif users.unread_domains:
            yield where, f"it may be in use, as {users.unread_domains[0]}"


def _kept_tpm(own: FoundDomain) -> Iterator[tuple[str, str]]:
    """State that libvirt keeps under the domain's UUID is that domain's alone."""
    for source in fromstring(own.xml).iterfind("devices/tpm/backend[@type='emulator']/source"):
        yield source.get("path", ""), _NOT_MADE
