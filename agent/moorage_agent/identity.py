"""Who this host is: its stored ID, and the marks that tell a reboot or a clone."""

import contextlib
import fcntl
import hashlib
import uuid
from collections.abc import Iterator
from pathlib import Path

import msgspec

from moorage_agent.discovery.sysfs import Sysfs
from moorage_agent.gaps import Unreadable, printable
from moorage_agent.stored import Versioned, read_stored
from moorage_common.errors import MoorageError
from moorage_common.files import write_durably
from moorage_common.systemd import credential
from moorage_common.wire.base import Uuid

STATE_FILE = "agent.json"
LOCK_FILE = "agent.lock"
FORMAT = 1

_FIRMWARE_FILES = ("sys/class/dmi/id/product_uuid", "sys/firmware/devicetree/base/system-id")
_FIRMWARE_CREDENTIAL = "moorage.machine"
# What the firmware of many boards says until a vendor fills it in, in either byte order.
_PLACEHOLDERS = (
    "00000000-0000-0000-0000-000000000000",
    "ffffffff-ffff-ffff-ffff-ffffffffffff",
    "03000200-0400-0500-0006-000700080009",
    "00020003-0004-0005-0006-000700080009",
)


class _State(Versioned, frozen=True):
    host_id: Uuid


@contextlib.contextmanager
def hold_host_id(state_dir: Path) -> Iterator[str]:
    """The stored ID, made on first use. No other agent can use the directory meanwhile."""
    try:
        state_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = (state_dir / LOCK_FILE).open("a")
    except OSError as error:
        cause = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise MoorageError(f"{state_dir} cannot be the state directory: {cause}") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise MoorageError(f"another agent is already running on {state_dir}") from error
        yield _load_or_create(state_dir / STATE_FILE)


def _load_or_create(path: Path) -> str:
    if not (path.exists() or path.is_symlink()):
        write_durably(path, msgspec.json.encode(_State(FORMAT, str(uuid.uuid4()))) + b"\n")
    return stored_host_id(path)


def stored_host_id(path: Path) -> str:
    try:
        return read_stored(path, _State, FORMAT).host_id
    except (msgspec.DecodeError, UnicodeError) as error:
        # A new ID would make this a new host, and strand the old one's allocations.
        raise MoorageError(
            f"{path} is corrupt ({error}). It holds this host's ID: restore it from a backup, "
            f'or write {{"format": {FORMAT}, "hostId": "ID"}} with the ID that '
            "`moorage hosts --json` shows. Delete it only to enrol as a new host."
        ) from error


def boot_id(sysfs: Sysfs) -> str:
    for source in (sysfs, Sysfs()):
        with contextlib.suppress(Unreadable):
            if found := source.text("proc/sys/kernel/random/boot_id"):
                return printable(found)
    return "unknown"


def machine_mark(sysfs: Sysfs) -> str | None:
    """A hash of the firmware's UUID or serial, which a cloned disk does not take along."""
    for found in _firmware_ids(sysfs):
        if found and found.lower() not in _PLACEHOLDERS:
            return hashlib.blake2b(found.lower().encode(), digest_size=16).hexdigest()
    return None


def _firmware_ids(sysfs: Sysfs) -> Iterator[str | None]:
    """Only root may read the UUID, so systemd reads it for an agent that runs as another user."""
    yield credential(_FIRMWARE_CREDENTIAL)
    for path in _FIRMWARE_FILES:
        with contextlib.suppress(Unreadable):
            yield sysfs.text(path)
