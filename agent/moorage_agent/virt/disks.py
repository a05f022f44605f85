"""How much of the host's guest storage a domain's disks may grow to."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from moorage_agent.discovery.storage import Filesystem
from moorage_agent.gaps import Unreadable
from moorage_agent.virt.domain_xml import Disk
from moorage_common.wire.base import MAX_AMOUNT

if TYPE_CHECKING:
    from moorage_agent.virt.connection import Connection, Guest


@dataclass(frozen=True)
class GuestStorage:
    filesystem: Filesystem | None
    volumes: tuple[str, ...] = ()
    measured: bool = True
    """False while the filesystem is configured but does not answer."""

    def holds(self, source: str, is_file: bool) -> bool:
        if source.startswith(self.volumes):
            return True
        if not (is_file and source.startswith("/")):
            return False
        if not self.measured:
            raise Unreadable("the guest storage cannot be measured")
        try:
            return self.filesystem is not None and self.filesystem.holds(Path(source))
        except OSError as error:
            raise Unreadable(f"{source}: {error.strerror}") from error


def disk_gb(
    connection: "Connection", guest: "Guest", disks: list[Disk], storage: GuestStorage
) -> int:
    total = 0
    for disk in disks:
        if disk.booked is not None:
            total += _virtual_size(guest, disk) if disk.booked else 0
        elif disk.kind == "volume":
            path, size = connection.volume(*disk.source.split("/", 1))
            total += size if storage.holds(path, is_file=not path.startswith("/dev/")) else 0
        elif storage.holds(disk.source, is_file=disk.kind == "file"):
            total += _virtual_size(guest, disk)
    return min(-(-total // 1024**3), MAX_AMOUNT)


def _virtual_size(guest: "Guest", disk: Disk) -> int:
    """From the image where we may read it, since libvirt has to disturb a running QEMU."""
    with contextlib.suppress(OSError):
        if disk.kind == "file" and (size := _image_size(Path(disk.source), disk.format)):
            return size
    return guest.disk_bytes(disk.target)


def _image_size(path: Path, image_format: str | None) -> int | None:
    with path.open("rb") as image:
        header = image.read(32)
        if image_format in (None, "raw"):
            return image.seek(0, os.SEEK_END)
    if image_format == "qcow2" and header.startswith(b"QFI\xfb"):
        return int.from_bytes(header[24:32], "big")
    return None
