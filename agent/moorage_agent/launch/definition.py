"""A new guest's domain XML. No I/O."""

import itertools
import re
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, fromstring, tostring

from moorage_agent.gaps import printable
from moorage_agent.launch.claim_xml import add_claim
from moorage_agent.launch.elements import add
from moorage_agent.launch.firmware import add_firmware
from moorage_agent.launch.interfaces import add_interface
from moorage_agent.launch.platform import Platform
from moorage_agent.launch.records import AttemptRecord, Claim
from moorage_agent.launch.storage import CONSOLE, DISK, SEED_ISO, BaseImage
from moorage_agent.launch.volumes import VolumeDisk
from moorage_agent.virt import marks
from moorage_common.wire.builds import GuestSpec

_SPARE_SLOTS = 4


class Disks(NamedTuple):
    has_root: bool
    base: BaseImage | None = None
    volumes: Sequence[VolumeDisk] = ()


def domain_xml(
    record: AttemptRecord,
    claim: Claim,
    guest: GuestSpec,
    disks: Disks,
    on: Platform,
    cpus_by_node: Mapping[int, frozenset[int]] | None = None,
    cpu_model: str | None = None,
) -> str:
    domain = Element("domain", type=on.virt_type)
    slug = re.sub(r"[^A-Za-z0-9_]+", "-", guest.name)[:40].strip("-") or "guest"
    add(domain, "name", f"{slug}-{record.instance[:8]}")
    add(domain, "uuid", record.instance)
    add(domain, "title", printable(guest.name))
    project, user = printable(guest.project), printable(guest.user)
    marks.write(
        domain, instance=record.instance, attempt=record.attempt, project=project, user=user
    )
    _add_machine(domain, on, cpu_model)
    devices = add(domain, "devices")
    _add_disks(devices, Path(record.directory), guest, disks)
    for position, network in enumerate(guest.networks):
        vf = next((each.address for each in claim.devices if each.network == position), None)
        add_interface(devices, network, vf)
    # A terminal with a log, so that `virsh console` works too.
    serial = add(devices, "serial", type="pty")
    add(serial, "log", file=str(Path(record.directory) / CONSOLE), append="on")
    add(devices, "controller", type="usb", model="none")
    add(devices, "memballoon", model="none")
    if on.machine:
        _add_what_images_expect(devices, Path(record.directory), on)
        add_firmware(domain, guest, Path(record.directory), on.architecture)
    add_claim(domain, claim, cpus_by_node or {})
    if on.machine:
        _add_slots(devices)
    return tostring(domain, encoding="unicode")


def add_volume(volume: VolumeDisk, *definitions: Element) -> Element:
    """A disk with a target and an alias that none of these has."""
    taken = {each.get("dev") for d in definitions for each in d.iterfind("devices/disk/target")}
    position = next(
        each
        for each in itertools.count(1)
        if f"vd{_letters(each)}" not in taken
        and all(marks.labelled(d, f"volume{each}") is None for d in definitions)
    )
    return _add_volume(Element("devices"), volume, position)


def _add_what_images_expect(devices: Element, directory: Path, on: Platform) -> None:
    """The display is shown nowhere, but a boot loader that wants one hangs without it."""
    add(add(devices, "video"), "model", type="vga" if on.architecture == "x86_64" else "virtio")
    add(add(devices, "rng", model="virtio"), "backend", "/dev/urandom", model="random")
    channel = add(devices, "channel", type="unix")
    add(channel, "target", type="virtio", name="org.qemu.guest_agent.0")
    # Cloud kernels have no driver for SATA.
    add(devices, "controller", type="scsi", model="virtio-scsi")
    seed = add(devices, "disk", type="file", device="cdrom")
    add(seed, "driver", name="qemu", type="raw")
    add(seed, "source", file=directory / SEED_ISO)
    add(seed, "target", dev="sda", bus="scsi")
    marks.label(seed, "seed", booked=False)


def _add_slots(devices: Element) -> None:
    """A device can be plugged only into a port that was there at the start."""
    on_ports = ("disk", "interface", "hostdev", "rng", "channel", "video")
    needed = sum(each.tag in on_ports for each in devices)
    add(devices, "controller", type="pci", model="pcie-root")
    for _ in range(needed + _SPARE_SLOTS):
        add(devices, "controller", type="pci", model="pcie-root-port")


def _add_machine(domain: Element, on: Platform, cpu_model: str | None) -> None:
    system = add(domain, "os")
    kind = add(system, "type", "hvm", arch=on.architecture)
    if on.machine:
        kind.set("machine", on.machine)
        add(add(domain, "features"), "acpi")
    if on.architecture == "aarch64" and on.virt_type != "kvm":
        add(domain.findall("features")[0], "gic", version=3)  # Version 2 ends at 8 vCPUs.
    add(domain, "clock", offset="utc")
    cpu = add(domain, "cpu")
    if cpu_model:
        cpu.attrib.update(mode="custom", match="exact")
        cpu.extend(fromstring(cpu_model))
    elif on.virt_type == "kvm":
        cpu.set("mode", "host-passthrough" if on.architecture == "aarch64" else "host-model")
    elif on.architecture == "aarch64":
        cpu.set("mode", "maximum")


def _add_disks(devices: Element, directory: Path, guest: GuestSpec, disks: Disks) -> None:
    """Each chain is spelt out to its end, so that libvirt neither probes nor follows anything."""
    added = []
    if disks.has_root:
        source = Element("source", file=str(directory / DISK))
        root = _add_disk(devices, VolumeDisk("file", source, "qcow2"), 0)
        allocated = any("DISK_GB" in amounts for amounts in guest.allocations.values())
        marks.label(root, "root", booked=allocated or guest.disk_gb > 0)
        backing = add(root, "backingStore")
        if disks.base:
            backing.set("type", "file")
            add(backing, "format", type=disks.base.format)
            add(backing, "source", file=disks.base.path)
            add(backing, "backingStore")
        added.append(root)
    for volume in disks.volumes:
        added.append(_add_volume(devices, volume, len(added)))
    # Without an image the root disk is blank, and the first volume boots.
    if bootable := added[1:] if disks.has_root and not disks.base else added:
        add(bootable[0], "boot", order=1)


def _add_volume(devices: Element, volume: VolumeDisk, position: int) -> Element:
    disk = _add_disk(devices, volume, position)
    marks.label(disk, f"volume{position}", booked=False)
    add(disk, "backingStore")
    return disk


def _add_disk(devices: Element, volume: VolumeDisk, position: int) -> Element:
    disk = add(devices, "disk", type=volume.kind, device="disk")
    add(disk, "driver", name="qemu", type=volume.format, discard="unmap")
    disk.extend((volume.source, *volume.more))
    add(disk, "target", dev=f"vd{_letters(position)}", bus="virtio")
    return disk


def _letters(position: int) -> str:
    """a to z, then aa."""
    before, last = divmod(position, 26)
    return (_letters(before - 1) if before else "") + string.ascii_lowercase[last]
