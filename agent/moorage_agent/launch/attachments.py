"""Networks and volumes. They exist already: a build checks them, and never removes one."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree.ElementTree import fromstring

from msgspec.structs import replace

from moorage_agent.launch.disk_users import DiskUsers
from moorage_agent.launch.failures import NotAnywhere, NotHere
from moorage_agent.launch.formats import BadImage
from moorage_agent.launch.remote_volumes import (
    UNAVAILABLE,
    MountedShares,
    remote_disk,
    remote_place,
)
from moorage_agent.launch.volumes import VolumeDisk, as_disk, volume_places
from moorage_agent.virt.control import Control, VirtError
from moorage_common.wire.builds import NetworkSpec, VolumeSpec

_INTERFACES = Path("/sys/class/net")


def check_networks(control: Control, networks: Iterable[NetworkSpec]) -> None:
    for network in networks:
        if problem := _network_problem(control, network):
            reason = f"network {network.name} is not available on the host"
            raise NotHere(reason, problem, step="networking")


def _network_problem(control: Control, network: NetworkSpec) -> str | None:
    if network.kind == "bridge" and not (_INTERFACES / network.source).exists():
        return f"there is no bridge {network.source}"
    if network.kind == "bridge" and network.vlan and not _tells_vlans_apart(network):
        return f"bridge {network.source} ignores VLANs; set vlan_filtering on it"
    try:
        if network.kind == "network" and not control.network_is_active(network.source):
            return f"libvirt's network {network.source} is not active"
    except VirtError as error:
        return str(error)
    return None


def has_open_vswitch() -> bool:
    """By the device of its datapath, in the kernel or in user space."""
    return any((_INTERFACES / each).exists() for each in ("ovs-system", "ovs-netdev"))


def with_switch(network: NetworkSpec) -> NetworkSpec:
    """A port's binding has said what its bridge is. For any other, the host can tell."""
    return network if network.port else replace(network, open_vswitch=_is_open_vswitch(network))


def _is_open_vswitch(network: NetworkSpec) -> bool:
    """Its bridges are devices of its datapath, and not the kernel's own."""
    is_linux = (_INTERFACES / network.source / "bridge").exists()
    return network.kind == "bridge" and not is_linux and has_open_vswitch()


def _tells_vlans_apart(network: NetworkSpec) -> bool:
    filtering = _INTERFACES / network.source / "bridge/vlan_filtering"
    return _is_open_vswitch(network) or (
        filtering.exists() and filtering.read_text().strip() == "1"
    )


def find_volumes(
    control: Control, specs: Sequence[VolumeSpec], instance: str, shares: MountedShares
) -> list[VolumeDisk]:
    volumes = [_find_volume(control, each, instance, shares) for each in specs]
    check_volumes_free(control, specs, instance, shares)
    return volumes


def _find_volume(
    control: Control, spec: VolumeSpec, instance: str, shares: MountedShares
) -> VolumeDisk:
    name = f"{spec.pool}/{spec.volume}"
    try:
        if spec.remote:
            return remote_disk(spec, instance, shares)
        volume = fromstring(control.volume(spec.pool, spec.volume))
        return as_disk(fromstring(control.pool(spec.pool)), volume)
    except VirtError as error:
        raise NotHere(UNAVAILABLE, f"{name}: {error}") from error
    except BadImage as error:
        raise NotAnywhere(f"a volume {error}", f"{name} {error}") from error


def check_volumes_free(
    control: Control, specs: Sequence[VolumeSpec], instance: str, shares: MountedShares
) -> None:
    """A domain that only reads one, or has an overlay on it, would be harmed by a write too."""
    if not specs:
        return
    users = DiskUsers(control)
    users.add_domains(each for each in control.descriptions() if each.uuid != instance)
    for spec in specs:
        places = (
            volume_places(control, spec.pool, spec.volume)
            if not spec.remote
            else [remote_place(spec.remote, shares)]
        )
        for user in filter(None, map(users.of, places)):
            detail = f"{user} has {spec.pool}/{spec.volume}"
            raise NotAnywhere("a volume is attached to another guest", detail)
    if users.unread_domains:
        raise NotHere("the host cannot tell whether a volume is free", users.unread_domains[0])
