"""A heal pass: compare every guest with its claim, then decide which repairs to make."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from moorage_reconciler.heal.findings import (
    Finding,
    HeldFindings,
    braked,
    cap_releases,
    describe_hold,
    with_acceptance,
)
from moorage_reconciler.heal.judge.case import DarkHost, HealContext, gather
from moorage_reconciler.heal.judge.guest import judge_guest
from moorage_reconciler.model.consumer import CONSUMERS, CONSUMERS_BY_PROVIDER
from moorage_reconciler.model.evidence import patience_with
from moorage_reconciler.model.fleet import Fleet, FleetSnapshot, Steps
from moorage_reconciler.model.healing import HOLDS, LAST_LISTS
from moorage_reconciler.model.host import HOSTS, Host
from moorage_reconciler.model.on_host import own_providers, providers_of
from moorage_reconciler.model.plan import Plan, usage_shifts
from moorage_reconciler.model.provider import PROVIDERS, Provider
from moorage_reconciler.model.steps import in_order, those_of
from moorage_reconciler.usage.domain import UsageMeter
from moorage_reconciler.usage.shut_off import counts_disks_only

CHEAP_RECORDS_PER_STEP = 500
_ROOM_IS_FREED_FIRST = {"release": 0, "trim": 1, "adopt": 3}


class HealPlan(Struct, frozen=True):
    context: HealContext
    """Its fleet is as the repairs would leave it."""
    hosts: Sequence[Host]
    consumers: int
    unsettled: Collection[str]
    """The guests that were not plainly right."""
    findings: list[Finding]
    """About guests. Those with a repair come first, in the order to make them."""
    notes: list[str]


def plan_heal(context: HealContext, progress: Callable[[int, int], None]) -> Steps[HealPlan]:
    """The context's fleet and evidence are snapshots that the pass may keep and change."""
    context = yield from _with_hosts(context)
    hosts = yield from _hosts_in_scope(context)
    suspects, total = yield from _suspects(context, hosts, progress)
    judged = HeldFindings()
    for done, uuid in enumerate(suspects, total - len(suspects)):
        if finding := judge_with_brakes(uuid, context):
            judged.add(finding)
        progress(done, total)
        yield
    cap, claims = context.policy.max_releases, _snapshot(context).count(CONSUMERS)
    found, notes = cap_releases(judged.held, cap, claims, judged.releases_left_out())
    findings = yield from _in_turn([each for each in found if each.plan], context)
    findings += (each for each in found if not each.plan)
    findings += judged.summaries()
    return HealPlan(context, hosts, total, suspects, findings, notes)


def judge_with_brakes(uuid: str, context: HealContext) -> Finding | None:
    finding = judge_guest(gather(uuid, context))
    if finding is None or finding.kind not in context.policy.kinds:
        return None
    finding = with_acceptance(finding, context.fleet, context.now)
    if finding.action == "keep" and (hold := context.fleet.get(HOLDS, uuid)):
        # The other reason passes by itself, and this one does not.
        return replace(finding, reason=f"{finding.reason}; also, {describe_hold(hold)}")
    return braked(finding, context.fleet, context.policy.report_only)


def _with_hosts(context: HealContext) -> Steps[HealContext]:
    host_ids: dict[str, str] = {}
    dark: list[DarkHost] = []
    lists: list[tuple[float, str]] = []
    for count, host in enumerate(context.fleet.all(HOSTS)):
        host_ids[host.root] = host.id
        seen = context.evidence.get(host.id)
        if seen is None or seen.is_dark(context.now):
            since = max(seen.listed_after if seen else 0.0, context.memory.started_at)
            known = seen or context.fleet.get(LAST_LISTS, host.root)
            # After its last list, a guest may be sent there at least for as long as it seems well.
            until = since + max(context.policy.grace, patience_with(known.interval) if known else 0)
            dark.append(DarkHost(until, since, host.name, host.id, host.may_hold))
        else:
            lists.append((seen.listed_after, host.name))
        if count % CHEAP_RECORDS_PER_STEP == 0:
            yield
    dark.sort(reverse=True)
    return replace(
        context, host_ids=host_ids, dark_hosts=dark, oldest_list=min(lists, default=None)
    )


def _hosts_in_scope(context: HealContext) -> Steps[list[Host]]:
    policy, hosts = context.policy, context.fleet.all(HOSTS)
    if policy.only_guest:
        hosts = [site.host for site in gather(policy.only_guest, context).sites]
    in_scope = yield from those_of(hosts, lambda host: policy.only_host in (None, host.id))
    return (yield from in_order(in_scope, lambda host: host.name))


def _suspects(
    context: HealContext, hosts: Sequence[Host], progress: Callable[[int, int], None]
) -> Steps[tuple[Collection[str], int]]:
    """The guests in scope that are not plainly right, and how many are in scope."""
    policy = context.policy
    if policy.only_guest:
        return ([policy.only_guest], 1) if hosts or not policy.only_host else ([], 0)
    fleet, evidence = _snapshot(context), context.evidence
    right, claims = 0, fleet.count(CONSUMERS)
    suspects: dict[str, None] = {}
    described: dict[str, Collection[str]] = {}
    for host in hosts:
        if seen := evidence.get(host.id):
            described[host.id], doubtful = seen.domains, list(_not_plainly_right(host, context))
            right += len(seen.domains) - len(doubtful)
            suspects.update(dict.fromkeys(doubtful))
        progress(right, max(claims, right + len(suspects)))
        yield
    yield from fleet.source.build_index(CONSUMERS_BY_PROVIDER)
    for providers in _providers_in_scope(fleet, hosts[0] if policy.only_host else None):
        here = described.get(context.host_ids.get(next(iter(providers.values())).root, ""), ())
        held = (uuid for each in providers for uuid in fleet.keys_with(CONSUMERS_BY_PROVIDER, each))
        for count, uuid in enumerate((each for each in held if each not in here), 1):
            if not any(uuid in described.get(id, ()) for id in evidence.hosts_listing(uuid)):
                suspects[uuid] = None
            if count % CHEAP_RECORDS_PER_STEP == 0:
                yield
        yield
    return suspects, right + len(suspects)


def _providers_in_scope(fleet: Fleet, only: Host | None) -> Iterable[Mapping[str, Provider]]:
    if only:
        return filter(None, [own_providers(fleet, only)])
    return (tree.providers for tree in fleet.trees.values())


def _snapshot(context: HealContext) -> FleetSnapshot:
    assert isinstance(context.fleet, FleetSnapshot)
    return context.fleet


def _not_plainly_right(host: Host, context: HealContext) -> Iterable[str]:
    """Nearly every guest is on one host and holds what it uses there. This is the quick test."""
    providers = providers_of(host, context.fleet)
    is_right, judged = UsageMeter(host, providers).is_right, context.policy.consumer_types
    claim_of, hosts_listing = context.fleet.get, context.evidence.hosts_listing
    for uuid, domain in context.evidence[host.id].domains.items():
        claim = claim_of(CONSUMERS, uuid)
        if claim is None or claim.type not in judged:
            yield uuid
            continue
        for row in claim.allocations:
            if row.provider not in providers:
                yield uuid
                break
        else:
            moving = domain.migration or len(hosts_listing(uuid)) > 1
            if not moving and counts_disks_only(domain, host):
                if judge_guest(gather(uuid, context)):
                    yield uuid
            elif moving or not is_right(domain, claim.allocations):
                yield uuid


def _in_turn(repairs: list[Finding], context: HealContext) -> Steps[list[Finding]]:
    """Fit each guest into the room that the repairs before it leave, as applying them will."""
    planned: list[Finding] = []
    for first in sorted(repairs, key=lambda each: _ROOM_IS_FREED_FIRST.get(each.action, 2)):
        assert first.consumer is not None
        refit = first.action != "release"
        if finding := judge_with_brakes(first.consumer, context) if refit else first:
            planned.append(finding)
            _pretend(finding.plan, _snapshot(context))
        yield
    return planned


def _pretend(plan: Plan, fleet: Fleet) -> None:
    used: dict[str, Counter[str]] = {}
    shifts = usage_shifts(plan.consumers)
    providers = {uuid: each for uuid, _ in shifts if (each := fleet.get(PROVIDERS, uuid))}
    for (uuid, name), amount in shifts.items():
        used.setdefault(uuid, Counter(providers[uuid].used))[name] += amount
    fleet.apply(
        {
            PROVIDERS: {uuid: replace(providers[uuid], used=+now) for uuid, now in used.items()},
            CONSUMERS: {edit.uuid: edit.after for edit in plan.consumers},
        }
    )
