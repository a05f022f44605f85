"""The steps of a port in Neutron. Each looks first at how the port stands."""

from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from msgspec import UNSET, Struct
from msgspec.structs import replace

from moorage_reconciler.instances.sources import Held, StepFailed
from moorage_reconciler.model.catalogue import Network
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.link import LinkOnHost, OutsideLink
from moorage_reconciler.openstack.clients.neutron import (
    PORTS_PER_PAGE,
    check_requests_shown,
    port_of,
    profile_of,
)
from moorage_reconciler.openstack.clients.service import Service
from moorage_reconciler.openstack.clients.session import CloudError, CloudRefused, unless
from moorage_reconciler.openstack.sources.cloud import Cloud, in_step
from moorage_reconciler.openstack.sources.networks import neutron_of
from moorage_reconciler.openstack.sources.ports import (
    NeutronPort,
    PortBinding,
    Subnet,
    addresses_of,
    how_to_plug,
    needs_of,
)

_OF_A_HOST = ("allocation", "pci_slot", "physical_network", "migrating_to")
"""The keys of a binding's profile that Moorage writes. The rest are the port's owner's."""
_NO_ROOM = {
    "OverQuota": "the project has no quota left for a port",
    "IpAddressGenerationFailure": "it has no address left",
    "IpAddressGenerationFailureAllSubnets": "it has no address left",
}
_NOT_BOUND = "PortBindingError"


class _Marked(Struct):
    id: str
    device_id: str


def owner_for(site: str) -> str:
    """Neutron posts events only for an owner that begins so."""
    return f"compute:moorage-{site}"


class NeutronPorts:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud

    async def reserve(self, link: OutsideLink) -> OutsideLink:
        network = _network(link)
        with in_step("Neutron"):
            api = await neutron_of(self._cloud)
            if (port := await _own_port(api, link)) is None:
                id = await (_take if network.port else _create)(api, link)
                port = await api.get(_path(id), "port", NeutronPort)
            if port.resource_request is UNSET and (
                port.qos_policy_id or port.qos_network_policy_id
            ):
                await check_requests_shown(api)
        return replace(link, handle=port.id, network=replace(network, needs=needs_of(port)))

    async def connect(self, link: OutsideLink, at: LinkOnHost, host: Host) -> LinkOnHost:
        with in_step("Neutron"):
            api = await neutron_of(self._cloud)
            port = await _needed_port(api, link)
            profile = _profile_for(port, link, at, host)
            if port.host != at.host_name and any(
                e.host_name == port.host for e in link.connections
            ):
                binding = await _bind_beside(api, port, at.host_name, profile)
            else:
                change = {"binding:host_id": at.host_name, "binding:profile": profile}
                await _drop_binding(api, port, at.host_name)
                port = await _update(api, port, change)
                binding = PortBinding(at.host_name, port.vif_type, port.vif_details)
            spec, abilities = how_to_plug(_network(link), port, binding)
            # On a routed network, it gets its addresses only when it is bound.
            subnets = {
                id: await api.get(f"/subnets/{id}", "subnet", Subnet)
                for id in {each.subnet_id for each in port.fixed_ips}
            }
        spec = replace(spec, addresses=addresses_of(port, subnets))
        return replace(at, network=spec, abilities=abilities)

    async def activate(self, link: OutsideLink, at: LinkOnHost) -> None:
        with in_step("Neutron"):
            api = await neutron_of(self._cloud)
            port = await _needed_port(api, link)
            if port.host != at.host_name:
                await api.call("PUT", f"{_path(port.id, at.host_name)}/activate", object)

    async def disconnect(self, link: OutsideLink, at: LinkOnHost) -> None:
        if any(e.host_name == at.host_name and e.host != at.host for e in link.connections):
            return  # Neutron knows only names, so the binding is the other host's now.
        with in_step("Neutron"):
            api = await neutron_of(self._cloud)
            if (port := await _own_port(api, link)) is None:
                return
            if port.host == at.host_name:
                await _update(api, port, _unbound(port))
                return
            await _drop_binding(api, port, at.host_name)
            if (profile := profile_of(port)).get("migrating_to") == at.host_name:
                rest = {key: value for key, value in profile.items() if key != "migrating_to"}
                await _update(api, port, {"binding:profile": rest})

    async def release(self, link: OutsideLink) -> None:
        with in_step("Neutron"):
            api = await neutron_of(self._cloud)
            if (port := await _own_port(api, link)) is None:
                return
            if not _network(link).port:
                await unless(HTTPStatus.NOT_FOUND, api.call("DELETE", _path(port.id), object))
                return
            for at in link.connections:
                await _drop_binding(api, port, at.host_name)
            if port := await _own_port(api, link):
                await _update(api, port, _unbound(port) | {"device_id": "", "device_owner": ""})

    async def is_plugged(self, link: OutsideLink, at: LinkOnHost) -> bool:
        with in_step("Neutron"):
            port = await _own_port(await neutron_of(self._cloud), link)
        return port is not None and (port.host, port.status) == (at.host_name, "ACTIVE")

    async def held(self, site: str) -> list[Held]:
        query = {"device_owner": owner_for(site), "fields": ["id", "device_id"]}
        with in_step("Neutron"):
            api = await neutron_of(self._cloud)
            ports = await api.all_pages("/ports", query | {"limit": PORTS_PER_PAGE}, list[_Marked])
        return [Held("network", e.id, e.device_id, f"port {e.id} in Neutron") for e in ports]


def _network(link: OutsideLink) -> Network:
    assert link.network is not None
    return link.network


def _path(port: str, host: str | None = None) -> str:
    return f"/ports/{port}" + (f"/bindings/{quote(host, '')}" if host else "")


def _marks(link: OutsideLink) -> dict[str, str]:
    return {"device_id": link.instance, "device_owner": owner_for(link.site)}


async def _own_port(api: Service, link: OutsideLink) -> NeutronPort | None:
    """None if it is not made or taken yet, is gone, or has been given to something else."""
    if id := link.handle or _network(link).port:
        port = await unless(HTTPStatus.NOT_FOUND, api.get(_path(id), "port", NeutronPort))
    else:
        query = {"network_id": _network(link).id, "mac_address": link.mac}
        port = next(iter(await api.all_pages("/ports", query, list[NeutronPort])), None)
    return port if port and port.device_id == link.instance else None


async def _needed_port(api: Service, link: OutsideLink) -> NeutronPort:
    if (port := await _own_port(api, link)) is None:
        raise StepFailed(f"its port {link.handle} was deleted or taken away", refused=True)
    return port


async def _create(api: Service, link: OutsideLink) -> str:
    """Neutron refuses a second port with the same MAC address, so a repeat cannot make two."""
    network = _network(link)
    port = {"network_id": network.id, "project_id": network.project_id, "mac_address": link.mac}
    try:
        made = await api.call("POST", "/ports", dict[str, _Marked], {"port": port | _marks(link)})
    except CloudRefused as error:
        if why := _NO_ROOM.get(error.code or ""):
            raise StepFailed(why, str(error), refused=True) from None
        raise
    return made["port"].id


async def _take(api: Service, link: OutsideLink) -> str:
    id = _network(link).port
    port = await unless(HTTPStatus.NOT_FOUND, api.get(_path(id), "port", NeutronPort))
    if port is None or port.device_id not in ("", None, link.instance):
        raise StepFailed(f"port {id} is {'in use' if port else 'gone'} by now", refused=True)
    return (await _update(api, port, dict(_marks(link)))).id


async def _update(api: Service, port: NeutronPort, change: dict[str, Any]) -> NeutronPort:
    """Only if nobody has changed it since it was read."""
    revision = port.revision_number
    headers = {} if revision is None else {"If-Match": f"revision_number={revision}"}
    url, answer = api.url + _path(port.id), dict[str, NeutronPort]
    return (await api.session.call(api.name, "PUT", url, answer, headers, {"port": change}))["port"]


async def _bind_beside(
    api: Service, port: NeutronPort, host: str, profile: dict[str, Any]
) -> PortBinding:
    """An inactive binding. With `migrating_to`, the switch there is ready before the guest is."""
    body = {"binding": {"host": host, "vnic_type": port.vnic_type, "profile": profile}}
    await _drop_binding(api, port, host)
    try:
        made = await api.call("POST", f"{_path(port.id)}/bindings", dict[str, PortBinding], body)
    except CloudError as error:
        if error.code != _NOT_BOUND:
            raise
        return PortBinding(host, "binding_failed")
    if (current := await api.get(_path(port.id), "port", NeutronPort)).host == port.host:
        await _update(
            api, current, {"binding:profile": profile_of(current) | {"migrating_to": host}}
        )
    return made["binding"]


async def _drop_binding(api: Service, port: NeutronPort, host: str) -> None:
    """An inactive one, if there is one."""
    if port.host != host:
        await unless(HTTPStatus.NOT_FOUND, api.call("DELETE", _path(port.id, host), object))


def _unbound(port: NeutronPort) -> dict[str, Any]:
    rest = {key: value for key, value in profile_of(port).items() if key not in _OF_A_HOST}
    return {"binding:host_id": "", "binding:profile": rest}


def _profile_for(
    port: NeutronPort, link: OutsideLink, at: LinkOnHost, host: Host
) -> dict[str, Any]:
    profile: dict[str, Any] = _unbound(port)["binding:profile"]
    asking = port_of(port)
    if asking and at.providers and len(at.providers) == len(asking.groups):
        profile["allocation"] = asking.binding_to(at.providers)
    if at.function:
        profile |= {"pci_slot": at.function, "physical_network": _network(link).source}
    return profile
