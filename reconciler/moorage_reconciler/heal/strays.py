"""Ports and attachments that bear this Moorage's mark and have no instance. It only reports."""

import asyncio
from collections.abc import Mapping

from moorage_reconciler.heal.findings import Finding, with_acceptance
from moorage_reconciler.heal.judge.case import HealPolicy
from moorage_reconciler.instances.sources import Held, LinkService, StepFailed
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.link import LINKS_BY_INSTANCE, ONLY_SITE, SITE_MARKS, LinkKind

LIST_SECONDS = 60.0

_KINDS = {"network": "stray_port", "volume": "stray_attachment"}


async def stray_findings(
    ledger: Ledger, services: Mapping[LinkKind, LinkService], policy: HealPolicy
) -> list[Finding]:
    site, found = ledger.fleet.get(SITE_MARKS, ONLY_SITE), []
    for kind, service in services.items():
        if site and not policy.only_host and _KINDS[kind] in policy.kinds:
            found += await _in_service(ledger, kind, service, site.mark)
    asked_for = (each for each in found if policy.only_guest in (None, each.consumer))
    return [with_acceptance(each, ledger.fleet, ledger.clock()) for each in asked_for]


async def _in_service(
    ledger: Ledger, kind: LinkKind, service: LinkService, site: str
) -> list[Finding]:
    """A list takes time, so only what is in two of them, with no link in between, is a stray."""
    try:
        async with asyncio.timeout(LIST_SECONDS):
            suspects = [e for e in await service.held(site) if not _is_linked(ledger.fleet, e)]
            still = set(await service.held(site)) if suspects else set()
    except (StepFailed, TimeoutError) as error:
        what = "ports" if kind == "network" else "attachments"
        reason = f"Moorage's {what} could not be listed: {str(error) or 'no answer in time'}"
        return [Finding("unlisted_service", reason, standing="incomplete", facts=kind)]
    return [
        Finding(
            _KINDS[each.kind],
            f"{each.what} is marked as this Moorage's, but instance {each.instance} does not "
            "have it; remove it there once you know that no guest uses it",
            each.instance,
        )
        for each in suspects
        if each in still and not _is_linked(ledger.fleet, each)
    ]


def _is_linked(fleet: FleetView, held: Held) -> bool:
    """A link whose answer is not stored yet may be the one that made it."""
    return any(
        held.id in (link.handle, link.name, *(at.handle for at in link.connections)) or link.step
        for link in fleet.find(LINKS_BY_INSTANCE, held.instance)
        if link.kind == held.kind
    )
