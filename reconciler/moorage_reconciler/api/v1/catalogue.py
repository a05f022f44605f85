"""Flavors, images, networks and volumes. Tenants read names; administrators, everything."""

from msgspec.structs import replace

from moorage_common.wire import catalogue as wire
from moorage_reconciler.api.v1.routing import Routes, delete, get, post
from moorage_reconciler.instances.catalogue import (
    Catalogue,
    check_flavor_fields,
    check_image_fields,
)
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.catalogue import (
    FLAVORS,
    IMAGES,
    NETWORKS,
    VOLUMES,
    Flavor,
    Image,
    Network,
    Volume,
)
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.instance import INSTANCES_BY_VOLUME
from moorage_reconciler.model.lookup import new_name
from moorage_reconciler.model.policy import Action
from moorage_reconciler.model.token import Caller
from moorage_reconciler.scheduling.new_flavor import resources_of, without_effect


class CatalogueRoutes(Routes):
    ledger: Ledger
    catalogue: Catalogue

    @post("/flavors", status=201, check=check_flavor_fields)
    async def create_flavor(self, body: wire.NewFlavor) -> wire.FlavorView:
        return _flavor(await self.catalogue.add_flavor(body))

    @get("/flavors", Action.GET_CATALOGUE)
    async def list_flavors(self, caller: Caller) -> wire.FlavorList:
        visible = self.catalogue.visible(caller, FLAVORS)
        return wire.FlavorList(tuple(_flavor(each) for each in visible))

    @get("/flavors/{name}", Action.GET_CATALOGUE)
    async def get_flavor(self, name: str, caller: Caller) -> wire.FlavorView:
        return _flavor(self.catalogue.get(caller, FLAVORS, name))

    @delete("/flavors/{name}")
    async def delete_flavor(self, name: str) -> None:
        await self.catalogue.remove(FLAVORS, name)

    @post("/images", status=201, check=check_image_fields)
    async def create_image(self, body: wire.NewImage, caller: Caller) -> wire.ImageView:
        image = Image(
            new_name(body.name), body.url, body.format, body.sha256.lower(), body.firmware, body.tpm
        )
        return _image(await self.catalogue.add(IMAGES, image), caller)

    @get("/images", Action.GET_CATALOGUE)
    async def list_images(self, caller: Caller) -> wire.ImageList:
        visible = self.catalogue.visible(caller, IMAGES)
        return wire.ImageList(tuple(_image(each, caller) for each in visible))

    @get("/images/{name}", Action.GET_CATALOGUE)
    async def get_image(self, name: str, caller: Caller) -> wire.ImageView:
        return _image(self.catalogue.get(caller, IMAGES, name), caller)

    @delete("/images/{name}")
    async def delete_image(self, name: str) -> None:
        await self.catalogue.remove(IMAGES, name)

    @post("/networks", status=201)
    async def create_network(self, body: wire.NewNetwork, caller: Caller) -> wire.NetworkView:
        source = new_name(body.source, "source")
        network = Network(
            new_name(body.name), body.kind, source, body.wait_for_plug, body.vlan, body.mtu
        )
        return _network(await self.catalogue.add(NETWORKS, network), caller)

    @get("/networks", Action.GET_CATALOGUE)
    async def list_networks(self, caller: Caller) -> wire.NetworkList:
        visible = self.catalogue.visible(caller, NETWORKS)
        return wire.NetworkList(tuple(_network(each, caller) for each in visible))

    @get("/networks/{name}", Action.GET_CATALOGUE)
    async def get_network(self, name: str, caller: Caller) -> wire.NetworkView:
        return _network(self.catalogue.get(caller, NETWORKS, name), caller)

    @delete("/networks/{name}")
    async def delete_network(self, name: str) -> None:
        await self.catalogue.remove(NETWORKS, name)

    @post("/volumes", status=201)
    async def create_volume(self, body: wire.NewVolume, caller: Caller) -> wire.VolumeView:
        return self._volume(await self.catalogue.add_volume(body), caller)

    @get("/volumes", Action.GET_CATALOGUE)
    async def list_volumes(self, caller: Caller) -> wire.VolumeList:
        visible = self.catalogue.visible(caller, VOLUMES)
        return wire.VolumeList(tuple(self._volume(each, caller) for each in visible))

    @get("/volumes/{name}", Action.GET_CATALOGUE)
    async def get_volume(self, name: str, caller: Caller) -> wire.VolumeView:
        return self._volume(self.catalogue.get(caller, VOLUMES, name), caller)

    @delete("/volumes/{name}")
    async def delete_volume(self, name: str) -> None:
        await self.catalogue.remove(VOLUMES, name)

    def _volume(self, volume: Volume, caller: Caller) -> wire.VolumeView:
        fleet = self.ledger.fleet
        holder = fleet.find_one(INSTANCES_BY_VOLUME, volume.name)
        view = wire.VolumeView(volume.name, volume.project, holder.id if holder else None)
        if not caller.is_admin:
            return view
        hosts = tuple(host.name if (host := fleet.get(HOSTS, id)) else id for id in volume.hosts)
        return replace(view, pool=volume.pool, volume=volume.volume, hosts=hosts)


def _flavor(flavor: Flavor) -> wire.FlavorView:
    return wire.FlavorView(
        flavor.name,
        flavor.vcpus,
        flavor.ram_mb,
        flavor.disk_gb,
        flavor.extra_specs,
        without_effect(flavor),
        resources_of(flavor),
    )


def _image(image: Image, caller: Caller) -> wire.ImageView:
    url = image.url if caller.is_admin else None
    return wire.ImageView(image.name, image.format, image.sha256, url, image.firmware, image.tpm)


def _network(network: Network, caller: Caller) -> wire.NetworkView:
    view = wire.NetworkView(network.name, network.kind, mtu=network.mtu)
    hidden = {"source": network.source, "wait_for_plug": network.wait_for_plug}
    return replace(view, vlan=network.vlan, **hidden) if caller.is_admin else view
