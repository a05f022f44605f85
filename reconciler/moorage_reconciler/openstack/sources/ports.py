"""Reading Neutron's ports and subnets as what a host has to be told. No I/O."""

import ipaddress
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct, field

from moorage_common.wire.builds import OPEN_VSWITCH, PORTS, NetworkSpec
from moorage_common.wire.first_boot import FixedAddress, FixedRoute
from moorage_reconciler.instances.sources import StepFailed
from moorage_reconciler.model.catalogue import Need, Network
from moorage_reconciler.openstack.clients.neutron import ListedPort, port_of

VNIC_TYPES = {"normal": "bridge", "direct": "sriov"}
"""Those that a host can plug, with the kind of network that each is."""

_NOT_BOUND = ("unbound", "binding_failed")


class FixedIp(Struct):
    subnet_id: str
    ip_address: str | None = None


class NeutronPort(ListedPort, kw_only=True):
    name: str = ""
    project_id: str
    network_id: str
    mac_address: str
    device_owner: str = ""
    status: str = ""
    admin_state_up: bool = True
    fixed_ips: list[FixedIp] = []
    ip_allocation: str | None = None
    qos_policy_id: str | None = None
    qos_network_policy_id: str | None = None
    vnic_type: str = field(name="binding:vnic_type", default="normal")
    vif_type: str | None = field(name="binding:vif_type", default=None)
    vif_details: dict[str, Any] | None = field(name="binding:vif_details", default=None)


class PortBinding(Struct):
    host: str
    vif_type: str | None = None
    vif_details: dict[str, Any] | None = None

    @property
    def has_failed(self) -> bool:
        return self.vif_type in _NOT_BOUND


class HostRoute(Struct):
    destination: str
    nexthop: str


class Subnet(Struct):
    id: str
    cidr: str
    gateway_ip: str | None = None
    dns_nameservers: list[str] = []
    host_routes: list[HostRoute] = []


def needs_of(port: NeutronPort) -> tuple[Need, ...]:
    asking = port_of(port)
    groups = asking.groups if asking else ()
    return tuple(Need(each.resources, tuple(sorted(each.traits))) for each in groups)


def addresses_of(port: NeutronPort, subnets: Mapping[str, Subnet]) -> tuple[FixedAddress, ...]:
    return tuple(
        FixedAddress(
            f"{_plain(each.ip_address)}/{subnet.cidr.partition('/')[2]}",
            _plain(subnet.gateway_ip) if subnet.gateway_ip else None,
            _routes(subnet.host_routes),
            tuple(map(_plain, subnet.dns_nameservers)),
        )
        for each in port.fixed_ips
        if each.ip_address and (subnet := subnets[each.subnet_id])
    )


def how_to_plug(
    network: Network, port: NeutronPort, binding: PortBinding
) -> tuple[NetworkSpec, tuple[str, ...]]:
    """With the abilities that this takes."""
    kind, details = binding.vif_type, binding.vif_details or {}

    def spec(source: object, **more: Any) -> NetworkSpec:
        mac, mtu = port.mac_address.lower(), network.mtu
        return NetworkSpec(
            network.name, network.kind, str(source), mac, mtu=mtu, port=port.id, **more
        )

    if network.kind == "sriov" and kind == "hw_veb":
        return spec(network.source, vlan=int(details.get("vlan") or 0) or None), (PORTS,)
    if network.kind == "bridge" and kind == "bridge":
        return spec(details.get("bridge_name") or f"brq{port.network_id[:11]}"), (PORTS,)
    if network.kind == "bridge" and kind == "ovs":
        if details.get("ovs_hybrid_plug"):  # Plugged directly, no security group would apply.
            raise _unfit(binding, "with the iptables_hybrid firewall; use the openvswitch one")
        return spec(details.get("bridge_name") or "br-int", open_vswitch=True), (
            PORTS,
            OPEN_VSWITCH,
        )
    if binding.has_failed:
        detail = f"Neutron could not bind port {port.id} on {binding.host}; see its agents there"
        raise StepFailed("it cannot be bound to the host", detail, refused=True, elsewhere=True)
    raise _unfit(binding, f"as {kind}, and only bridge, ovs and hw_veb can be plugged")


def _unfit(binding: PortBinding, how: str) -> StepFailed:
    detail = f"on {binding.host}, Neutron binds it {how}"
    return StepFailed("the host cannot plug it", detail, refused=True, elsewhere=True)


def _routes(routes: Iterable[HostRoute]) -> tuple[FixedRoute, ...]:
    return tuple(
        FixedRoute(str(ipaddress.ip_network(each.destination, strict=False)), _plain(each.nexthop))
        for each in routes
    )


def _plain(address: str) -> str:
    return str(ipaddress.ip_address(address.strip()))
