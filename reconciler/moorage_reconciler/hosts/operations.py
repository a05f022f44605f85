"""What an operator does to a host: disable, place, replace or retire it, or withhold a device."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator

from msgspec import UNSET
from msgspec.structs import replace

from moorage_common.typed import as_id, name_meant
from moorage_common.wire.hosts import (
    GiveBack,
    HostChange,
    ReshapePreview,
    ReshapeQuestion,
    Withhold,
)
from moorage_common.wire.plans import PlanView
from moorage_reconciler.access.enrolment import revoke_credentials
from moorage_reconciler.hosts.devices import find_device, given_back
from moorage_reconciler.hosts.guests import guest_name
from moorage_reconciler.hosts.identity import START_AFRESH
from moorage_reconciler.hosts.journal import write_journalled, write_reshape
from moorage_reconciler.hosts.owners import remember_owners, trim_owners
from moorage_reconciler.hosts.plan_view import view_plan
from moorage_reconciler.hosts.reshape.carry import Blocked
from moorage_reconciler.hosts.reshape.check import check_report
from moorage_reconciler.hosts.reshape.planner import Reshape, plan_report, plan_reshape
from moorage_reconciler.hosts.reshape.retire import plan_retirement
from moorage_reconciler.hosts.sync import SyncService
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.errors import Conflict, Invalid, NotFound
from moorage_reconciler.model.evidence import Evidence
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.healing import DOUBTS, DOUBTS_BY_ROOT, LAST_LISTS
from moorage_reconciler.model.host import (
    CLASHES,
    CLASHES_BY_HOLDER,
    CLASHES_BY_ID,
    CLASHES_BY_NAME,
    HOSTS,
    TOPOLOGY_LEVELS,
    Clash,
    Host,
    derived_uuid,
)
from moorage_reconciler.model.lookup import find_host, lookup_host, new_name
from moorage_reconciler.model.plan import Plan, usage_shifts
from moorage_reconciler.model.provider import PROVIDERS
from moorage_reconciler.model.table import Index

_LINGERING = Index(HOSTS, lambda host: ("vanished",) if host.vanished else ())

DeviceResult = tuple[Host, str, bool]
"""The host, the device as the host knows it, and whether anything changed."""


class HostService:
    def __init__(self, ledger: Ledger, evidence: Evidence, sync: SyncService) -> None:
        self._ledger = ledger
        self._evidence = evidence
        self._sync = sync

    async def change(self, wanted: str, change: HostChange, who: str) -> Host:
        return await self._ledger.write(lambda d: change_host(d, find_host(d, wanted), change, who))

    async def withhold(self, wanted: str, order: Withhold, who: str) -> DeviceResult:
        if not (reason := order.reason.strip()):
            raise Invalid("give a reason, so that others know why the device is withheld")

        def decide(draft: Draft) -> DeviceResult:
            old = find_host(draft, wanted)
            device = find_device(old, order.device)
            goal = replace(old, withheld=old.withheld | {device: reason})
            why = f"{device}: {reason}"
            return self._set_withheld(draft, old, goal, "withhold", who, why), device, goal != old

        return await self._ledger.write(decide)

    async def give_back(self, wanted: str, order: GiveBack, who: str) -> DeviceResult:
        def decide(draft: Draft) -> DeviceResult:
            old = find_host(draft, wanted)
            device = find_device(old, order.device)
            goal = given_back(draft, old, device, order.wiped)
            why = f"{device} is {'wiped' if device in old.unwiped else 'given back'}"
            return self._set_withheld(draft, old, goal, "give-back", who, why), device, goal != old

        return await self._ledger.write(decide)

    def _set_withheld(
        self, draft: Draft, old: Host, goal: Host, action: str, who: str, why: str
    ) -> Host:
        if goal == old:
            return old
        reshape = plan_reshape(draft, old, goal, self._evidence.of(old.id).domains)
        draft.put(HOSTS, reshape.host)
        write_journalled(draft, reshape.host, reshape.plan, action, who, why)
        return reshape.host

    async def replace(self, wanted: str, newcomer: str | None, who: str) -> Host:
        """Give the host's tree and allocations to the agent that was refused in its favour."""

        def decide(draft: Draft) -> tuple[Host, Host]:
            old = find_host(draft, wanted)
            clash = _waiting_for(draft, old, newcomer)
            if clash.host_id != old.id and (other := draft.get(HOSTS, clash.host_id)):
                raise Conflict(
                    f"the newcomer is the host {other.name}, which has a tree of its own; "
                    f"retire {old.name} to free the name"
                )
            goal = replace(old, id=clash.host_id, name=clash.name, machine=clash.machine)
            reshape = plan_reshape(draft, old, replace(goal, tree_digest=None), {})
            why = f"ID {clash.host_id} on machine {clash.machine or 'unknown'} took over {old.id}"
            draft.delete(CLASHES, clash.key)
            if last := draft.get(LAST_LISTS, old.root):  # The next machine to report is this host.
                draft.put(LAST_LISTS, replace(last, boot_id=None))
            draft.delete(HOSTS, old.id)
            if old.id != clash.host_id:
                revoke_credentials(draft, old.id)
            draft.put(HOSTS, reshape.host)
            write_journalled(draft, reshape.host, reshape.plan, "replace", who, why)
            return old, reshape.host

        old, new = await self._ledger.write(decide)
        self._sync.forget(old.id)
        return new

    async def separate(self, wanted: str, newcomer: str | None) -> Host:
        """Let a clone report as a host of its own, though its agent keeps the copied ID."""

        def decide(draft: Draft) -> Host:
            host = find_host(draft, wanted)
            clash = _waiting_for(draft, host, newcomer)
            if clash.kind != "clone":
                raise Conflict("the newcomer has an ID of its own; give its agent another --name")
            if not clash.mark_lasts:
                raise Conflict(f"nothing lasting tells the two apart; {START_AFRESH}")
            if host.tree.launches:
                raise Conflict(f"the clone would be sent {host.name}'s builds; {START_AFRESH}")
            draft.put(CLASHES, replace(clash, separated_as=derived_uuid("clone", clash.key)))
            return host

        return await self._ledger.write(decide)

    async def dismiss(self, name: str) -> None:
        """Forget the refused agents that have this name or want this host's place."""

        def decide(draft: Draft) -> None:
            host = lookup_host(draft, name)
            clashes = [
                *draft.find(CLASHES_BY_NAME, name.strip()),
                *draft.find(CLASHES_BY_ID, as_id(name)),
            ]
            clashes += draft.find(CLASHES_BY_HOLDER, host.root) if host else ()
            waiting = [each for each in clashes if each.separated_as is None]
            if not waiting:
                raise NotFound(f"no refused agent is known by {name[:255]!r}")
            for clash in waiting:
                draft.delete(CLASHES, clash.key)

        await self._ledger.write(decide)

    def preview_retirement(self, wanted: str) -> PlanView:
        fleet = self._ledger.fleet
        return self._view(plan_retirement(fleet, find_host(fleet, wanted)), fleet)

    def _view(self, plan: Plan, fleet: FleetView) -> PlanView:
        return view_plan(plan, fleet, functools.partial(guest_name, fleet, self._evidence))

    async def retire(self, wanted: str, who: str) -> PlanView:
        def decide(draft: Draft) -> tuple[Host, PlanView]:
            host = find_host(draft, wanted, any_case=False)
            plan = plan_retirement(draft, host)
            shown = self._view(plan, draft)
            write_journalled(draft, host, plan, "retire", who, "an operator said that it is gone")
            remember_owners(draft, plan)
            draft.delete(LAST_LISTS, host.root)
            for doubt in draft.find(DOUBTS_BY_ROOT, host.root):
                draft.delete(DOUBTS, doubt.key)
            draft.delete(HOSTS, host.id)
            revoke_credentials(draft, host.id)
            for clash in list(draft.all(CLASHES)):
                waited_for_it = clash.holder == host.root and clash.separated_as is None
                if waited_for_it or host.id == clash.separated_as or clash.key == f"{host.id}/id":
                    draft.delete(CLASHES, clash.key)
            return host, shown

        host, shown = await self._ledger.write(decide)
        self._sync.forget(host.id)
        await trim_owners(self._ledger)
        return shown

    def preview_reshape(self, wanted: str, question: ReshapeQuestion) -> ReshapePreview:
        fleet = self._ledger.fleet
        host = find_host(fleet, wanted)
        check_report(host.name, question.tree, None)
        seen = self._evidence.of(host.id)
        domains = {each.uuid: each for each in question.domains} | seen.domains
        reshape = plan_report(fleet, host, host.name, question.tree, question.incomplete, domains)
        return ReshapePreview(
            host.id,
            host.name,
            reshape.host.blocked,
            question.incomplete,
            question.tree.notes,
            tuple(_over_capacity(fleet, reshape)),
            self._view(reshape.plan, fleet),
        )

    async def sweep(self) -> None:
        """Remove vanished devices that have been released, without waiting for a report."""
        hosts = self._ledger.fleet.find(_LINGERING, "vanished")
        await asyncio.gather(*(self._ledger.write(functools.partial(_sweep, h.id)) for h in hosts))


def change_host(draft: Draft, old: Host, change: HostChange, who: str) -> Host:
    levels = {level: getattr(change, level) for level in TOPOLOGY_LEVELS}
    levels = {k: name and new_name(name, k) for k, name in levels.items() if name is not UNSET}
    if change.disabled_reason and change.disabled is not True:
        raise Invalid("disabledReason goes with disabled: true")
    goal = replace(old, overrides=replace(old.overrides, **levels))
    action, why = "topology", "an operator set its topology"
    if change.disabled is not UNSET:
        reason = change.disabled_reason or old.disabled_reason
        goal = replace(goal, disabled=change.disabled)
        goal = replace(goal, disabled_reason=reason if goal.disabled else None)
        action = "disable" if goal.disabled else "enable"
        why = goal.disabled_reason or f"an operator {action}d it"
    reshape = plan_reshape(draft, old, goal, {})
    draft.put(HOSTS, reshape.host)
    if reshape.plan:
        write_journalled(draft, reshape.host, reshape.plan, action, who, why)
    return reshape.host


def _sweep(host_id: str, draft: Draft) -> None:
    host = draft.get(HOSTS, host_id)
    if host is None:
        return
    with contextlib.suppress(Blocked):  # Its next report will say why.
        reshape = plan_reshape(draft, host, host, {})
        write_reshape(draft, host, reshape.host, reshape.plan, "reconciler")


def _waiting_for(fleet: FleetView, host: Host, newcomer: str | None) -> Clash:
    waiting = [each for each in fleet.find(CLASHES_BY_HOLDER, host.root) if not each.separated_as]
    if newcomer:
        names = (name for each in waiting for name in (each.host_id, each.name, each.machine))
        newcomer = name_meant(newcomer, filter(None, names)) or as_id(newcomer)
    chosen = [each for each in waiting if newcomer in (None, each.host_id, each.name, each.machine)]
    if len(chosen) == 1:
        return chosen[0]
    if not waiting:
        raise Conflict(
            f"no other agent has reported as {host.name}; start the new machine's agent first"
        )
    listed = "; ".join(f"{c.name}, ID {c.host_id}, machine {c.machine}" for c in waiting)
    raise Conflict(f"say which newcomer is meant, by its ID, name or machine: {listed}")


def _over_capacity(fleet: FleetView, reshape: Reshape) -> Iterator[str]:
    shifts = usage_shifts(reshape.plan.consumers)
    edited = {edit.uuid: edit.after for edit in reshape.plan.providers}
    for uuid in dict.fromkeys([*edited, *(uuid for uuid, _ in shifts)]):
        provider = edited[uuid] if uuid in edited else fleet.get(PROVIDERS, uuid)
        if provider is None:
            continue
        for name, inventory in reshape.host.opened(provider).inventories.items():
            used = provider.used.get(name, 0) + shifts[uuid, name]
            if used > inventory.capacity:
                yield f"{provider.name} would have {used} {name} in use, of {inventory.capacity}"
