"""Wiring for the services that launches take their images, networks and volumes from."""

import asyncio
from dataclasses import replace

from moorage_reconciler.app.parts import Parts
from moorage_reconciler.instances.sources import Sources, from_catalogue


def open_sources(parts: Parts) -> Sources:
    config, sources = parts.config.sources, from_catalogue(parts.ledger)
    if config.cloud is None:
        return sources
    # The SDK takes half a second to load, and most sites do without it.
    from moorage_reconciler.openstack.clients.clouds import find_cloud
    from moorage_reconciler.openstack.clients.session import Session
    from moorage_reconciler.openstack.sources.cinder import Cinder
    from moorage_reconciler.openstack.sources.cloud import Cloud
    from moorage_reconciler.openstack.sources.glance import Glance

    cloud = Cloud(Session(find_cloud(config.cloud)))

    async def close_at_the_end() -> None:
        try:
            await asyncio.Event().wait()
        finally:
            cloud.session.close()

    parts.workers.append(close_at_the_end)
    if config.images == "glance":
        sources = replace(sources, images=Glance(cloud))
    if config.volumes == "cinder":
        cinder = Cinder(cloud)
        sources = replace(sources, volumes=cinder, services={**sources.services, "volume": cinder})
    return sources
