"""Attaching a volume to a guest, and detaching it. The running guest goes first: it may refuse."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from xml.etree.ElementTree import Element, fromstring, tostring

from moorage_agent.launch.attachments import find_volumes
from moorage_agent.launch.attempt import LocalAttempt
from moorage_agent.launch.definition import add_volume
from moorage_agent.launch.elements import remove
from moorage_agent.launch.failures import BuildFailure, NotHere
from moorage_agent.launch.remote_volumes import forget_passwords, store_passwords
from moorage_agent.launch.volumes import disks_by_serial, place_of, volume_places
from moorage_agent.moves.identity import note_identities
from moorage_agent.tasks.local import LocalTask
from moorage_agent.virt.control import VirtError
from moorage_common.durations import format_duration
from moorage_common.wire.builds import VolumeSpec

_NO_SLOT = "No more available PCI slots"
_SAVED = "the guest's memory is saved; start it first"


def attach(task: LocalTask, spec: VolumeSpec) -> None:
    try:
        _attach(task, spec)
    except BuildFailure:
        _forget_password(task, spec)
        raise


def _attach(task: LocalTask, spec: VolumeSpec) -> None:
    control, disk_in = task.control, _finder(task, spec)
    if control.has_saved_state(task.instance):
        raise NotHere(_SAVED)
    live, saved = _live(task), _saved(task)
    # Only its next boot has it if the guest let go after a detach had given up.
    disk = next((each for each in map(disk_in, (live, saved)) if each is not None), None)
    if disk is None:
        (volume,) = find_volumes(control, [spec], task.instance, task.site.shares)
        if record := task.site.records.active(task.instance):
            note_identities(Path(record.directory), [volume], task.site.settings.sysfs)
        disk = add_volume(volume, live, saved)
    if spec.remote:
        store_passwords(control, _directory(task), task.instance, [spec])
    disk = deepcopy(disk)
    remove(disk, "address")  # The other definition may have something else in that slot.
    if disk_in(live) is None:
        task.check()
        try:
            if control.has_qemu(task.instance):
                control.plug(task.instance, tostring(disk, encoding="unicode"))
        except VirtError as error:
            if disk_in(_live(task)) is None:  # The error alone does not prove that.
                raise NotHere(_why_not_plugged(error), str(error)) from error
    if disk_in(saved) is None:
        saved.findall("devices")[0].append(disk)
        control.define(tostring(saved, encoding="unicode"))


def detach(task: LocalTask, spec: VolumeSpec, timeout: float) -> None:
    control, disk_in = task.control, _finder(task, spec)
    if control.has_saved_state(task.instance):
        raise NotHere(_SAVED)
    if (disk := disk_in(_saved(task))) is not None and disk.find("boot") is not None:
        raise NotHere("the guest boots from that volume")

    def is_released() -> bool:
        return not control.has_qemu(task.instance) or disk_in(_live(task)) is None

    if (disk := disk_in(_live(task))) is not None and not is_released():
        detail = ""
        try:
            control.unplug(task.instance, tostring(disk, encoding="unicode"))
        except VirtError as error:  # An earlier request may still be with the guest.
            detail = str(error)
        if not task.wait_until(is_released, timeout):
            raise NotHere(
                f"the guest did not release the volume within {format_duration(timeout)}; "
                "unmount it, or stop the guest",
                detail,
            )
    saved = _saved(task)
    if (disk := disk_in(saved)) is not None:
        saved.findall("devices")[0].remove(disk)
        control.define(tostring(saved, encoding="unicode"))
    _forget_password(task, spec)


def _forget_password(task: LocalTask, spec: VolumeSpec) -> None:
    domains = (_live(task), _saved(task)) if spec.remote else ()
    if domains and all(_finder(task, spec)(each) is None for each in domains):
        forget_passwords(task.control, _directory(task), task.instance, spec.volume)


def _directory(task: LocalTask) -> Path:
    return LocalAttempt.behind(task.site, task.instance, task.domain()).directory


def _live(task: LocalTask) -> Element:
    return fromstring(task.domain().xml)


def _saved(task: LocalTask) -> Element:
    return fromstring(task.control.saved_definition(task.instance))


def _why_not_plugged(error: VirtError) -> str:
    if _NO_SLOT in str(error):
        return "the guest has no free slot; stop it, attach the volume and start it"
    return "the hypervisor could not attach the volume"


def _finder(task: LocalTask, spec: VolumeSpec) -> Callable[[Element], Element | None]:
    """Gives a domain's disk that is the volume, or a snapshot of it."""
    if spec.remote:
        return lambda domain: disks_by_serial(domain).get(spec.volume)
    places = volume_places(task.control, spec.pool, spec.volume)
    if not places:
        detail = f"pool {spec.pool} is missing or inactive, or has no {spec.volume}"
        raise NotHere("the volume is not available on the host", detail)

    def is_volume(layer: Element) -> bool:
        named = ((each.get("pool"), each.get("volume")) for each in layer.iterfind("source"))
        return (spec.pool, spec.volume) in named or place_of(layer) in places

    def disk_in(domain: Element) -> Element | None:
        disks = domain.iterfind("devices/disk")
        return next((each for each in disks if any(map(is_volume, each.iter()))), None)

    return disk_in
