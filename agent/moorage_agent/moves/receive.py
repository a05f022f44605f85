"""A move's destination: making room for the guest, and saying what has come."""

import os
from xml.etree.ElementTree import fromstring, tostring

import msgspec

from moorage_agent.launch import storage
from moorage_agent.launch.attempt import LocalAttempt
from moorage_agent.launch.build import GuestBuilder
from moorage_agent.launch.failures import NotHere
from moorage_agent.launch.files import file_id
from moorage_agent.launch.storage import DISK, STARTED
from moorage_agent.launch.volumes import disks_by_serial, place_of
from moorage_agent.moves import adopted, carrier
from moorage_agent.moves.berth import Berth
from moorage_agent.moves.identity import identity_of, written_disks
from moorage_agent.tasks.local import LocalTask
from moorage_agent.virt import marks
from moorage_common.files import sync_directory
from moorage_common.wire.builds import Order, ReceiveTask
from moorage_common.wire.migration import MoveProgress, Presence


def receive(task: LocalTask, wanted: ReceiveTask) -> None:
    """All that a build does short of defining the domain, so the guest is not yet touched."""
    if wanted.adopted:
        adopted.receive(task, wanted)
        return
    site, order = task.site, Order(task.instance, task.record.attempt, "run", wanted.guest)

    def latest() -> Order:
        task.check()
        return order

    attempt = LocalAttempt.of(site, order)
    xml = (
        attempt.record.phase == "building" and GuestBuilder(attempt, wanted.guest, latest).prepare()
    )
    if not xml:
        raise NotHere("the host has taken part in this move before")
    attempt.note(may_have_domain=True, move=order.attempt)
    if wanted.link_from and (attempt.directory / DISK).exists():
        link_disk(task, attempt, wanted.link_from)
    domain = fromstring(xml)
    places = map(place_of, written_disks(domain))
    volumes = {e: identity_of(e, site.settings.sysfs) for e in places if isinstance(e, str)}
    assert attempt.record.claim is not None
    folders = str(attempt.directory), str(site.images.directory)
    sources = {
        serial: tostring(source, encoding="unicode")
        for serial, disk in disks_by_serial(domain).items()
        for source in disk.iterfind("source[@protocol]")
    }
    claim, cpus = attempt.record.claim, site.cpus_by_node()
    ports = tuple(each for each in wanted.guest.networks if each.port)
    berth = Berth(order.attempt, *folders, claim, cpus, volumes, sources=sources, ports=ports)
    task.note(move=MoveProgress(berth=msgspec.json.encode(berth).decode()))


def link_disk(task: LocalTask, attempt: LocalAttempt, source: str) -> None:
    """Each host then has its own name for the one file, and can remove that without harm."""
    disk = attempt.directory / DISK
    attempt.note(disk=None)
    disk.unlink(missing_ok=True)
    try:
        os.link(task.site.guests / source / DISK, disk, follow_symlinks=False)
    except OSError as error:
        task.note(move=MoveProgress(must_copy=True))
        raise NotHere("its disk is not on storage that both hosts share", str(error)) from error
    sync_directory(attempt.directory)
    attempt.note(disk=file_id(disk))


def what_has_come(task: LocalTask) -> Presence:
    """A carrier that has arrived is unloaded first."""
    record = task.site.records.get(task.record.attempt)
    if (record is None or record.adopted) and adopted.is_adopted(task.control.find(task.instance)):
        return adopted.what_has_come(task)
    attempt = LocalAttempt.of(task.site, Order(task.instance, task.record.attempt, "abandon"))
    if (own := attempt.domain()) is None:
        return "absent"
    if attempt.is_arriving():
        return "arriving"
    if marks.is_carrier(fromstring(own.xml)):
        carrier.unload(task.control, task.instance, own.xml)
        storage.make_file(attempt.directory / STARTED)
        return "copied"
    return "copied" if own.power == "off" and (attempt.directory / STARTED).exists() else own.power
