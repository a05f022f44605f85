"""A pool's volume as a disk, and the places that a disk or a volume stands for."""

from pathlib import Path, PurePosixPath
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, fromstring

from moorage_agent.launch.formats import BadImage, virtual_size
from moorage_agent.virt.control import Control, Missing

DiskSource = str | tuple[str, str]
"""A path, or a protocol and an image's name. Hosts are left out, as one cluster has many."""

_FOLDER_POOLS = ("dir", "fs", "netfs", "vstorage", "logical")
"""Each has its volumes, by name, under its target path."""
_NETWORK_POOLS = ("rbd", "gluster", "sheepdog")
"""libvirt refuses their volumes as disks of the type `volume`."""


class VolumeDisk(NamedTuple):
    kind: str
    """libvirt's disk type."""
    source: Element
    format: str
    more: tuple[Element, ...] = ()
    """The disk's other children."""


def as_disk(pool: Element, volume: Element) -> VolumeDisk:
    kind, name = volume.get("type"), volume.findtext("name", "")
    path = volume.findtext("target/path", "")
    probed = next((each.get("type", "raw") for each in volume.iterfind("target/format")), "raw")
    if kind in ("dir", "netdir", "ploop"):
        raise BadImage("is a directory")
    if pool.get("type") in _NETWORK_POOLS:
        # Only gluster's formats are probed, and the agent cannot read a header there.
        if pool.get("type") == "gluster" and probed not in ("raw", "iso"):
            raise BadImage(f"is {probed} in a gluster pool, where only raw can be checked")
        return VolumeDisk("network", _network_source(pool, name), "raw")
    if kind == "block":
        return VolumeDisk("block", Element("source", dev=path), "raw")
    if kind == "file":
        return VolumeDisk("file", Element("source", file=path), _safe_format(path, probed))
    return VolumeDisk(
        "volume", Element("source", pool=pool.findtext("name", ""), volume=name), "raw"
    )


def _safe_format(path: str, probed: str) -> str:
    """libvirt guesses a file's format from its content, which an earlier guest may have written."""
    if probed in ("raw", "iso"):
        return "raw"
    if probed != "qcow2":
        raise BadImage(f"is {probed}, not raw or qcow2")
    virtual_size(Path(path), "qcow2")
    return "qcow2"


def _network_source(pool: Element, volume: str) -> Element:
    protocol = pool.get("type", "")
    source = Element("source", protocol=protocol, name=_image_name(pool, volume))
    source.extend(Element("host", each.attrib) for each in pool.iterfind("source/host"))
    # A pool gives the type to <auth>, and a disk to <secret>.
    for auth in pool.iterfind("source/auth[secret]"):
        secret = Element("secret", auth.findall("secret")[0].attrib)
        secret.set("type", auth.get("type", "ceph"))
        SubElement(source, "auth", username=auth.get("username", "")).append(secret)
    return source


def _image_name(pool: Element, volume: str) -> str:
    if pool.get("type") == "sheepdog":
        return volume
    folders = (each.get("path", "").strip("/") for each in pool.iterfind("source/dir"))
    return str(PurePosixPath(pool.findtext("source/name", ""), *folders, volume))


def place_of(disk: Element) -> DiskSource | None:
    """Of a <disk> or a <backingStore> that names no pool."""
    source = disk.find("source")
    if source is None:
        return None
    if not (protocol := source.get("protocol")):
        return source.get("file") or source.get("dev")
    name = source.get("name", "").strip("/")
    return protocol, f"{name}/0" if protocol == "iscsi" and "/" not in name else name


def disks_by_serial(domain: Element) -> dict[str, Element]:
    return {each.findtext("serial", ""): each for each in domain.iterfind("devices/disk[serial]")}


def volume_places(control: Control, pool_name: str, volume: str) -> list[DiskSource]:
    """A pool that is inactive lists no volume, so as much as can be comes from the pool's XML."""
    try:
        pool = fromstring(control.pool(pool_name))
    except Missing:
        return []
    kind = pool.get("type")
    if kind in _NETWORK_POOLS:
        return [(kind, _image_name(pool, volume))]
    if kind in _FOLDER_POOLS:
        return [str(Path(pool.findtext("target/path", ""), volume))]
    places: list[DiskSource] = []
    if kind in ("iscsi", "iscsi-direct"):
        lun = volume.rpartition(":")[2]  # Of `unit:0:0:1`.
        targets = (each.get("path") for each in pool.iterfind("source/device"))
        places += (("iscsi", f"{target}/{lun}") for target in targets)
    if path := control.volume_path(pool_name, volume):
        places.append(path)
    return places
