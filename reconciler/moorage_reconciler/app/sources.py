"""Wiring for the services that launches take their images, networks and volumes from.

Their modules are imported only if one is named: the SDK takes half a second to load.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from moorage_reconciler.access.auth import TokenAuth
from moorage_reconciler.api.nova_events import NovaEvents
from moorage_reconciler.app.parts import Parts
from moorage_reconciler.instances.linker import Linker
from moorage_reconciler.instances.sources import Sources, from_catalogue
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.openstack.config import SourcesConfig


def check_sources(config: SourcesConfig) -> None:
    """At the start, so that a standby does not find out when it has to take over."""
    if config.cloud:
        from moorage_reconciler.openstack.sources.opening import open_cloud

        open_cloud(config.cloud).session.close()


def add_sources(parts: Parts, tracker: Tracker) -> Sources:
    config, sources = parts.config.sources, open_sources(parts)
    linker = Linker(tracker, sources.services)
    parts.link_services.update(sources.services)
    parts.workers.append(linker.work)
    parts.metrics.append(linker.metrics)
    if config.cloud and sources.services:
        from moorage_reconciler.openstack.sources.opening import authenticator_for_events

        authenticator = authenticator_for_events(config.cloud, TokenAuth(parts.ledger))
        parts.nova_events = NovaEvents(parts.ledger, linker, authenticator)
        parts.workers.append(partial(_at_the_end, authenticator.aclose))
    if config.networks == "neutron":
        parts.workers.append(linker.watch_plugs)
    return sources


def open_sources(parts: Parts) -> Sources:
    config, sources = parts.config.sources, from_catalogue(parts.ledger)
    if config.cloud is None:
        return sources
    from moorage_reconciler.openstack.sources.cloud import Cloud
    from moorage_reconciler.openstack.sources.opening import open_cloud, with_services

    def for_this_term(name: str) -> Cloud:
        cloud = open_cloud(name)
        parts.workers.append(partial(_at_the_end, cloud.aclose))
        return cloud

    return with_services(sources, config, partial(for_this_term, config.cloud))


async def _at_the_end(close: Callable[[], Awaitable[None]]) -> None:
    try:
        await asyncio.Event().wait()
    finally:
        await close()
