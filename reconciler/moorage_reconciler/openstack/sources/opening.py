"""Putting the services that `[sources]` names in the catalogue's place. Nothing is sent yet."""

from collections.abc import Callable
from dataclasses import replace

from moorage_reconciler.access.auth import Authenticator
from moorage_reconciler.instances.sources import Sources
from moorage_reconciler.openstack.auth import KeystoneAuth
from moorage_reconciler.openstack.authtoken import by_default
from moorage_reconciler.openstack.clients.clouds import find_cloud
from moorage_reconciler.openstack.clients.session import Session
from moorage_reconciler.openstack.config import SourcesConfig
from moorage_reconciler.openstack.sources.cinder import CinderVolumes
from moorage_reconciler.openstack.sources.cloud import Cloud
from moorage_reconciler.openstack.sources.glance import GlanceImages
from moorage_reconciler.openstack.sources.networks import NeutronNetworks
from moorage_reconciler.openstack.sources.neutron import NeutronPorts


def open_cloud(name: str) -> Cloud:
    return Cloud(Session(find_cloud(name)))


def with_services(sources: Sources, config: SourcesConfig, cloud: Callable[[], Cloud]) -> Sources:
    """Each has a session of its own, so that one that hangs takes no turns from the others."""
    if config.images == "glance":
        sources = replace(sources, images=GlanceImages(cloud()))
    if config.networks == "neutron":
        services = {**sources.services, "network": NeutronPorts(neutron := cloud())}
        sources = replace(sources, networks=NeutronNetworks(neutron), services=services)
    if config.volumes == "cinder":
        cinder = CinderVolumes(cloud())
        sources = replace(sources, volumes=cinder, services={**sources.services, "volume": cinder})
    return sources


def authenticator_for_events(name: str, issued: Authenticator) -> KeystoneAuth:
    """Neutron has only Keystone's tokens, whichever the rest of the API takes."""
    return KeystoneAuth(by_default(find_cloud(name)), issued)
