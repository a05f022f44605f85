"""Another service's volume as a disk. Its password lies in a private secret of libvirt's."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from moorage_agent.launch import storage
from moorage_agent.launch.elements import add
from moorage_agent.launch.failures import NotHere
from moorage_agent.launch.files import is_plain_file
from moorage_agent.launch.formats import virtual_size
from moorage_agent.launch.volumes import DiskSource, VolumeDisk
from moorage_agent.virt.control import Control
from moorage_common.wire.builds import VolumeSpec
from moorage_common.wire.volumes import RemoteVolume

MountedShares = Mapping[str, str]
"""Where each is mounted."""

UNAVAILABLE = "a volume is not available on the host"


def remote_disk(spec: VolumeSpec, instance: str, shares: MountedShares) -> VolumeDisk:
    """Its serial number is its ID, by which both the guest and the agent know it."""
    remote = spec.remote
    assert remote is not None
    more = Element("disk")
    add(more, "serial", spec.volume)
    if remote.read_only:
        add(more, "readonly")
    if remote.limits:
        tuning = add(more, "iotune")
        for name, limit in remote.limits.items():
            add(tuning, name, limit)
    sizes = {"logical": remote.logical_block_size, "physical": remote.physical_block_size}
    if any(sizes.values()):
        add(more, "blockio", **{f"{kind}_block_size": n for kind, n in sizes.items() if n})
    if remote.protocol != "share":
        return VolumeDisk(
            "network", _source(remote, _usage(instance, spec.volume)), "raw", (*more,)
        )
    if not is_plain_file(file := _file(remote, shares)):
        raise NotHere(UNAVAILABLE, f"there is no file {file}; is {remote.share} mounted there?")
    if remote.format == "qcow2":  # What a raw one begins with is only the guest's data.
        virtual_size(file, "qcow2")
    return VolumeDisk("file", Element("source", file=str(file)), remote.format, (*more,))


def remote_place(remote: RemoteVolume, shares: MountedShares) -> DiskSource:
    is_file = remote.protocol == "share"
    return str(_file(remote, shares)) if is_file else (remote.protocol, remote.name)


def store_passwords(
    control: Control, directory: Path, instance: str, specs: Iterable[VolumeSpec]
) -> None:
    """The attempt's directory gets a mark first. A libvirt may have no driver for secrets."""
    for spec in specs:
        if spec.remote and spec.remote.password:
            storage.make_file(directory / storage.HAS_SECRETS)
            secret, usage = Element("secret", private="yes"), _usage(instance, spec.volume)
            add(add(secret, "usage", type="iscsi"), "target", usage)
            control.set_secret(usage, tostring(secret, encoding="unicode"), spec.remote.password)


def forget_passwords(control: Control, directory: Path, instance: str, volume: str = "") -> None:
    """That of one volume, or of all."""
    if (directory / storage.HAS_SECRETS).exists():
        control.remove_secrets(_usage(instance, volume))


def _usage(instance: str, volume: str) -> str:
    return f"moorage/{instance}/{volume}"


def _file(remote: RemoteVolume, shares: MountedShares) -> Path:
    mounts = {_spelling(share): path for share, path in shares.items()}
    if (mount := mounts.get(_spelling(remote.share or ""))) is None:
        raise NotHere(UNAVAILABLE, f"launch.shares does not say where {remote.share} is mounted")
    if "/" in remote.name:
        raise NotHere(UNAVAILABLE, f"{remote.name} is not the name of a file on {remote.share}")
    return Path(mount, remote.name)


def _spelling(share: str) -> str:
    server, _, path = share.strip().partition("/")
    return f"{server.lower()}/{path.rstrip('/')}"


def _source(remote: RemoteVolume, usage: str) -> Element:
    source = Element("source", protocol=remote.protocol, name=remote.name)
    for server in remote.servers:
        add(source, "host", name=server.name, port=server.port)
    if remote.secret:
        add(add(source, "auth", username=remote.user), "secret", type="ceph", uuid=remote.secret)
    elif remote.password:
        add(add(source, "auth", username=remote.user), "secret", type="iscsi", usage=usage)
    if remote.initiator:
        add(add(source, "initiator"), "iqn", name=remote.initiator)
    return source
