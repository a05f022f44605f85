"""A guest's NICs in its domain XML. No I/O."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element

from moorage_agent.launch.elements import add, pci_address, remove
from moorage_common.wire.builds import NetworkSpec


def add_interface(devices: Element, network: NetworkSpec, vf: str | None) -> None:
    if vf:
        interface = add(devices, "interface", type="hostdev", managed="yes")
        add(add(interface, "source"), "address", type="pci", **pci_address(vf))
    else:
        interface = add(devices, "interface", type=network.kind)
        add(interface, "model", type="virtio")
        if network.mtu:  # The guest sets that of a VF itself, from its seed.
            add(interface, "mtu", size=network.mtu)
        if network.port:  # Neutron's agents find a port by this name.
            add(interface, "target", dev=f"tap{network.port[:11]}")
    _plug(interface, network)
    add(interface, "mac", address=network.mac)
    add(interface, "rom", enabled="no")


def replug(domain: Element, ports: Iterable[NetworkSpec]) -> None:
    """As they are bound on another host. The guest sees no change."""
    by_mac = {each.mac: each for each in ports}
    for interface in domain.iterfind("devices/interface"):
        for port in filter(
            None, (by_mac.get(e.get("address", "")) for e in interface.findall("mac"))
        ):
            for tag in ("vlan",) if port.kind == "sriov" else ("vlan", "source", "virtualport"):
                remove(interface, tag)
            _plug(interface, port)


def _plug(interface: Element, network: NetworkSpec) -> None:
    if network.kind != "sriov":
        add(interface, "source", **{network.kind: network.source})
    if network.open_vswitch:
        switch = add(interface, "virtualport", type="openvswitch")
        if network.port:
            add(switch, "parameters", interfaceid=network.port)
    if network.vlan:
        add(add(interface, "vlan"), "tag", id=network.vlan)
