"""What a destination has made ready, and a guest's definitions rewritten for it. No I/O."""

import copy
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, fromstring

from moorage_agent.launch.claim_xml import with_claim
from moorage_agent.launch.elements import remove
from moorage_agent.launch.interfaces import replug
from moorage_agent.launch.records import Claim
from moorage_agent.launch.volumes import disks_by_serial
from moorage_agent.virt import marks
from moorage_agent.virt.domain_xml import kibibytes
from moorage_common.wire.base import Uuid, Wire
from moorage_common.wire.builds import NetworkSpec

_PROSE = ("title", "description", "metadata")
_PINS = ("vcpupin", "emulatorpin")


class Berth(Wire, frozen=True):
    """One agent writes it and another reads it, so a new field needs a default."""

    attempt: Uuid
    directory: str
    images: str
    claim: Claim
    cpus_by_node: dict[int, frozenset[int]]
    volumes: dict[str, str]
    """What is behind each path, as `identity_of` says."""
    must_pin: bool = False
    """It has dedicated CPUs, which no guest may float over."""
    sources: dict[str, str] = {}
    """The XML by which it reaches each of another service's network volumes, by serial number."""
    ports: tuple[NetworkSpec, ...] = ()
    """Another service's, as they are bound here."""


def relocate(domain: Element, directory: Path, images: Path, berth: Berth) -> None:
    """Each of the attempt's files is the destination's own, whichever element names it."""
    folders = {f"{directory}/": f"{berth.directory}/", f"{images}/": f"{berth.images}/"}

    def there(value: str) -> str:
        old = next((each for each in folders if value.startswith(each)), None)
        return folders[old] + value.removeprefix(old) if old else value

    for element in (each for top in domain if top.tag not in _PROSE for each in top.iter()):
        element.text = element.text and there(element.text)
        element.attrib.update({name: there(value) for name, value in element.items()})
    marks.read(domain)["attempt"] = berth.attempt
    replug(domain, berth.ports)
    for serial, disk in disks_by_serial(domain).items():
        if source := berth.sources.get(serial):
            remove(disk, "./source")
            remove(disk, "./auth")  # Where libvirt puts it in what it sends.
            disk.append(fromstring(source))


def reclaim(
    saved: Element, old: Claim | None, berth: Berth, new_disk_gb: int | None = None
) -> None:
    """Give a saved definition the destination's hardware. A size that was set by hand stays,
    unless this is a resize.
    """
    if new_disk_gb and (root := marks.labelled(saved, "root")) is not None:
        marks.label(root, "root", booked=True)
    claim = berth.claim
    memory = saved.findall("memory")[0]
    size = int(saved.findtext("vcpu", "1")), kibibytes(memory.text, memory.get("unit"))
    is_as_claimed = size == (len(claim.pinning), sum(cell.size_kib for cell in claim.cells))
    if is_as_claimed or new_disk_gb is not None or claim.devices or claim.slices:
        with_claim(saved, old, claim, berth.cpus_by_node)
    else:
        repin(saved, berth)


def repin(domain: Element, berth: Berth) -> None:
    """Change where its vCPUs and memory lie on the host, and nothing that the guest can see."""
    model = copy.deepcopy(domain)
    with_claim(model, None, berth.claim, berth.cpus_by_node)
    vcpus = domain.findall("vcpu")[0]
    vcpus.attrib.pop("cpuset", None)
    if (tuning := domain.find("cputune")) is None:
        tuning = SubElement(domain, "cputune")
    tuning[:] = [each for each in tuning if each.tag not in _PINS]
    pins = (each for each in model.iterfind("cputune/*") if each.tag in _PINS)
    tuning.extend(each for each in pins if int(each.get("vcpu", 0)) < int(vcpus.text or 1))
    for thread in tuning.iterfind("iothreadpin"):
        thread.set("cpuset", tuning.findall("emulatorpin")[0].attrib["cpuset"])
    domain[:] = [each for each in domain if each.tag != "numatune"]
    for binding in model.iterfind("numatune"):
        if _cells(model) != _cells(domain):
            binding[:] = binding.findall("memory")
        domain.append(binding)


def _cells(domain: Element) -> list[int]:
    return [kibibytes(each.get("memory"), each.get("unit")) for each in domain.iterfind(".//cell")]
