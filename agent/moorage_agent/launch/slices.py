"""Making and removing vGPUs, through sysfs. Doing either twice is harmless."""

import os
from collections.abc import Iterable

from moorage_agent.discovery.mdev import MDEVS
from moorage_agent.discovery.pci import DEVICES
from moorage_agent.discovery.sysfs import Sysfs
from moorage_agent.launch.claim_devices import mdev_uuid
from moorage_agent.launch.records import Slice

_MOST_PER_GUEST = 64


def create(sysfs: Sysfs, slices: Iterable[Slice]) -> None:
    for piece in slices:
        parent = f"{DEVICES}/{piece.parent}"
        if piece.uuid is None:
            _set_type(sysfs, parent, piece.type.removeprefix("nvidia-"))
        elif sysfs.link(f"{MDEVS}/{piece.uuid}") is None:
            _write(sysfs, f"{parent}/mdev_supported_types/{piece.type}/create", piece.uuid)


def remove(sysfs: Sysfs, attempt: str, slices: Iterable[Slice]) -> None:
    """Only those that were made for the attempt."""
    made = {mdev_uuid(attempt, position) for position in range(_MOST_PER_GUEST)}
    for uuid in made.intersection(sysfs.names(MDEVS) or ()):
        _write(sysfs, f"{MDEVS}/{uuid}/remove", "1")
    for piece in slices:
        if piece.ours and piece.uuid is None and sysfs.names(f"{DEVICES}/{piece.parent}/nvidia"):
            _set_type(sysfs, f"{DEVICES}/{piece.parent}", "0")


def _set_type(sysfs: Sysfs, device: str, number: str) -> None:
    if sysfs.text(f"{device}/nvidia/current_vgpu_type") != number:
        _write(sysfs, f"{device}/nvidia/current_vgpu_type", number)


def _write(sysfs: Sysfs, path: str, text: str) -> None:
    descriptor = os.open(sysfs.root / path, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, f"{text}\n".encode())
    finally:
        os.close(descriptor)
