"""Findings about a host as a whole. None has a repair: each needs an operator."""

from collections.abc import Iterator, Mapping

from moorage_common.durations import format_duration
from moorage_common.wire.heal import Standing
from moorage_reconciler.heal.findings import Finding, with_acceptance
from moorage_reconciler.heal.judge.case import HealContext, HealPolicy
from moorage_reconciler.heal.judge.planner import HealPlan
from moorage_reconciler.heal.judge.sharing import shared_devices
from moorage_reconciler.model.consumer import CONSUMERS, Consumer
from moorage_reconciler.model.evidence import HostEvidence
from moorage_reconciler.model.fleet import Fleet, Steps
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.on_host import consumers_on, providers_of
from moorage_reconciler.model.provider import Provider

_GUESTS_UNKNOWN = "guests are unknown on this host: "
_SOURCES_THAT_HEAL_NEEDS = frozenset(["domains", "cpu", "memory", "pci"])


def host_findings(plan: HealPlan, fleet: Fleet) -> Steps[list[Finding]]:
    """What is left for an operator once the repairs are made. `fleet` is a snapshot from then."""
    context, guest = plan.context, plan.context.policy.only_guest
    claim = fleet.get(CONSUMERS, guest) if guest else None
    held = claim.by_provider() if claim else {}
    found: list[Finding] = []
    pools: set[str] = set()
    for host in plan.hosts:
        seen = context.evidence.get(host.id)
        found += _evidence_gaps(host, seen, context.now)
        if seen and not seen.is_stale(context.now):
            found += shared_devices(host, seen, context)
        own = providers_of(host, fleet)
        if host.displaced(own):
            reason = (
                f"a provider of {host.name} was deleted or moved to another tree, so its guests "
                "are not judged until its next report puts that back"
            )
            found.append(_gap(host, reason))
        for uuid, provider in own.items():
            if uuid not in pools and (not guest or uuid in held):
                found += _over_capacity(host, host.opened(provider))
        pools.update([host.pool] if host.pool else ())
        yield
    owners = {uuid: host for host in plan.hosts for uuid in host.vanished}
    for claim in consumers_on(fleet, owners).values():
        found += _vanished_devices(claim, owners, context)
        yield
    asked_for = []
    for each in found:
        if _is_asked_for(each, context.policy):
            asked_for.append(with_acceptance(each, fleet, context.now))
        yield
    return asked_for


def _is_asked_for(finding: Finding, policy: HealPolicy) -> bool:
    if policy.only_guest and finding.consumer not in (None, policy.only_guest):
        return False
    return finding.kind in policy.kinds or finding.standing == "incomplete"


def _gap(host: Host, reason: str, standing: Standing = "incomplete") -> Finding:
    return Finding("incomplete_host", reason, standing=standing, hosts={host.id: host.name})


def _evidence_gaps(host: Host, seen: HostEvidence | None, now: float) -> Iterator[Finding]:
    if seen is None or seen.is_silent(now):
        silence = seen and f"for {format_duration(now - seen.heard_at)}"
        reason = (
            f"{host.name} has not reported {silence or 'since the reconciler started'}; its "
            "allocations stay until it does, or until `moorage hosts retire` says that it is gone"
        )
        yield Finding(
            "silent_host", reason, standing="incomplete", hosts={host.id: host.name}, facts=()
        )
        return
    if seen.is_stale(now):
        yield _gap(host, f"{host.name} reports, but no scan of it is proven to be recent")
    for source, causes in seen.incomplete.items():
        gap = f"could not read its {source} completely ({'; '.join(causes[:3])})"
        if source == "domains":
            why = "; ".join(each.removeprefix(_GUESTS_UNKNOWN) for each in causes[:3])
            gap = f"could not list all its domains ({why}), so nothing is released there"
        needed = source in _SOURCES_THAT_HEAL_NEEDS
        yield _gap(host, f"{host.name} {gap}", "incomplete" if needed else "ok")


def _over_capacity(host: Host, provider: Provider) -> Iterator[Finding]:
    for name, used in provider.used.items():
        if (excess := -provider.unclaimed(name)) > 0:
            reason = (
                f"{provider.name} has {used} {name} in use and a capacity of {used - excess}, "
                f"so it is over by {excess}"
            )
            yield Finding("over_capacity", reason, hosts={host.id: host.name})


def _vanished_devices(
    claim: Consumer, owners: Mapping[str, Host], context: HealContext
) -> Iterator[Finding]:
    """`owners` has the host of each provider that has lost something."""
    for row in claim.allocations:
        host = owners.get(row.provider)
        if host is None or row.resource_class not in host.vanished[row.provider].inventories:
            continue
        seen, provider = context.evidence.get(host.id), context.provider(row.provider)
        name = context.guest_name(claim.uuid, seen.domains.get(claim.uuid) if seen else None)
        reason = (
            f"{name or claim.uuid} holds {row.resource_class} {row.amount} of "
            f"{provider.name if provider else row.provider}, which {host.name} no longer reports; "
            "it takes no new claims and goes once released"
        )
        yield Finding("vanished_device", reason, claim.uuid, hosts={host.id: host.name}, guest=name)
