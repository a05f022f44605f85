"""Finding a project's networks and ports in Neutron."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from moorage_common.errors import ConfigError
from moorage_common.typed import as_uuid
from moorage_reconciler.instances.sources import Asker
from moorage_reconciler.model.catalogue import Network
from moorage_reconciler.model.errors import Invalid
from moorage_reconciler.openstack.clients.neutron import PORTS_PER_PAGE
from moorage_reconciler.openstack.clients.service import Service, unversioned
from moorage_reconciler.openstack.sources.cloud import Cloud, at_request
from moorage_reconciler.openstack.sources.naming import all_named, only_one
from moorage_reconciler.openstack.sources.ports import VNIC_TYPES, NeutronPort


class _Segment(Struct):
    physnet: str | None = field(name="provider:physical_network", default=None)


class _Network(_Segment, kw_only=True):
    id: str
    name: str = ""
    project_id: str
    admin_state_up: bool = True
    port_security_enabled: bool = True
    subnets: list[str] = []
    mtu: int | None = None
    segments: list[_Segment] = []


class _Sharing(Struct):
    object_id: str
    target_project: str | None = None
    target_tenant: str | None = None


T = TypeVar("T", _Network, NeutronPort)
_Filter = dict[str, object]

_IDS_IN_A_URL = 100


async def neutron_of(cloud: Cloud) -> Service:
    if (api := await unversioned(cloud.session, "Neutron", "network", "/v2.0")) is None:
        raise ConfigError("the catalog has no Neutron")
    return api


class NeutronNetworks:
    """The caller has to see it, and whatever an administrator sees, it has to be the project's."""

    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud

    async def find(self, asker: Asker, ref: str) -> Network:
        project = await self._cloud.project_id(asker)
        with at_request("Neutron", f"network {ref!r}"):
            api = await neutron_of(self._cloud)

            async def listed(query: _Filter) -> list[_Network]:
                seen = await api.acting_as(asker.token).all_pages(
                    "/networks", query, list[_Network]
                )
                return await _usable_by(api, project, seen)

            network = await _one(
                "network", ref, listed, [{"project_id": project}, {"shared": True}]
            )
        if not network.admin_state_up:
            raise Invalid(f"network {ref!r} is turned off")
        if not network.subnets and network.port_security_enabled:
            raise Invalid(f"network {ref!r} has no subnet")
        return _entry(network, project)

    async def find_port(self, asker: Asker, ref: str) -> Network:
        project = await self._cloud.project_id(asker)
        with at_request("Neutron", f"port {ref!r}"):
            api = await neutron_of(self._cloud)

            async def listed(query: _Filter) -> list[NeutronPort]:
                query = query | {"project_id": project, "limit": PORTS_PER_PAGE}
                return await api.acting_as(asker.token).all_pages(
                    "/ports", query, list[NeutronPort]
                )

            port = await _one("port", ref, listed, [{}])
            # Only an administrator sees a network's physnet.
            network = await api.get(f"/networks/{port.network_id}", "network", _Network)
        if why := _why_unusable(port):
            raise Invalid(f"port {ref!r} {why}")
        entry = replace(_entry(network, project), port=port.id, mac=port.mac_address.lower())
        entry = replace(entry, wait_for_plug=port.admin_state_up)
        if VNIC_TYPES[port.vnic_type] == "bridge":
            return entry
        physnets = (each.physnet for each in (network, *network.segments))
        if (physnet := next(filter(None, physnets), None)) is None:
            raise Invalid(f"port {ref!r} is to be a VF, but its network is not a physical one")
        return replace(entry, kind="sriov", source=physnet)


def _entry(network: _Network, project: str) -> Network:
    name = "".join(filter(str.isprintable, network.name)).strip()[:255] or network.id
    mtu = network.mtu if network.mtu and 68 <= network.mtu <= 65535 else None
    return Network(name, "bridge", network.id, True, mtu=mtu, id=network.id, project_id=project)


def _why_unusable(port: NeutronPort) -> str | None:
    if port.device_id or port.device_owner:
        return "is in use"
    if port.vnic_type not in VNIC_TYPES:
        return f"has the vnic_type {port.vnic_type}; expected {' or '.join(VNIC_TYPES)}"
    if port.device_profile:
        return "has a device profile, which needs Cyborg"
    if not port.fixed_ips and port.ip_allocation == "immediate":
        return "has no address"
    return None


async def _usable_by(api: Service, project: str, networks: list[_Network]) -> list[_Network]:
    """To an administrator, `shared` does not say with whom."""
    foreign, shared = [each.id for each in networks if each.project_id != project], set()
    for start in range(0, len(foreign), _IDS_IN_A_URL):
        query = {"object_id": foreign[start : start + _IDS_IN_A_URL], "action": "access_as_shared"}
        for rule in await api.all_pages("/rbac-policies", query, list[_Sharing]):
            if (rule.target_project or rule.target_tenant) in ("*", project):
                shared.add(rule.object_id)
    return [each for each in networks if each.project_id == project or each.id in shared]


async def _one(
    what: str,
    ref: str,
    listed: Callable[[_Filter], Awaitable[list[T]]],
    everything: Sequence[_Filter],
) -> T:
    """By its ID, or by a name that no other has."""
    if (id := as_uuid(ref)) and (found := await listed({"id": id})):
        return found[0]
    among = await listed({"name": ref.strip()}) if ref.strip() else []
    if not among:  # Only a name that is not there as typed is worth a list of them all.
        among = list({e.id: e for some in everything for e in await listed(some)}.values())
    return only_one(what, ref, all_named(what, ref, among))
