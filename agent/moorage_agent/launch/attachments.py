"""Networks and volumes. They exist already: a build checks them, and never removes one."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import fromstring

from moorage_agent.launch.failures import NotAnywhere, NotHere
from moorage_agent.launch.formats import BadImage, virtual_size
from moorage_agent.virt.control import Control, VirtError
from moorage_common.wire.builds import NetworkSpec, VolumeSpec

_INTERFACES = Path("/sys/class/net")


class Volume(NamedTuple):
    kind: str
    """libvirt's disk type."""
    source: dict[str, str]
    format: str


def check_networks(control: Control, networks: Iterable[NetworkSpec]) -> None:
    for network in networks:
        if problem := _network_problem(control, network):
            reason = f"network {network.name} is not available on the host"
            raise NotHere(reason, problem, step="networking")


def _network_problem(control: Control, network: NetworkSpec) -> str | None:
    if network.kind == "bridge" and not (_INTERFACES / network.source).exists():
        return f"there is no bridge {network.source}"
    try:
        if network.kind == "network" and not control.network_is_active(network.source):
            return f"libvirt's network {network.source} is not active"
    except VirtError as error:
        return str(error)
    return None


def find_volume(control: Control, spec: VolumeSpec, in_use: Collection[str]) -> Volume:
    name = f"{spec.pool}/{spec.volume}"
    try:
        volume = fromstring(control.volume(spec.pool, spec.volume))
    except VirtError as error:
        raise NotHere("a volume is not available on the host", f"{name}: {error}") from error
    path = volume.findtext("target/path", "")
    if name in in_use or path in in_use:
        raise NotAnywhere("a volume is attached to another guest", f"another domain has {name}")
    if volume.get("type") == "block":
        return Volume("block", {"dev": path}, "raw")
    if volume.get("type") != "file":
        return Volume("volume", {"pool": spec.pool, "volume": spec.volume}, "raw")
    probed = next((each.get("type", "raw") for each in volume.iterfind("target/format")), "raw")
    return Volume("file", {"file": path}, _safe_format(name, path, probed))


def _safe_format(name: str, path: str, probed: str) -> str:
    """libvirt guesses a file's format from its content, which an earlier guest may have written."""
    if probed in ("raw", "iso"):
        return "raw"
    try:
        if probed != "qcow2":
            raise BadImage(f"is {probed}, not raw or qcow2")
        virtual_size(Path(path), "qcow2")
    except BadImage as error:
        raise NotAnywhere(f"a volume {error}", f"{name} {error}") from error
    return "qcow2"
