"""Instances as a caller may see them. Only an administrator learns anything of the layout."""

from datetime import UTC, datetime
from operator import attrgetter

from msgspec.structs import replace

from moorage_common.wire.addresses import GuestAddress
from moorage_common.wire.instances import (
    ActionView,
    EventView,
    FaultView,
    InstanceView,
    PortView,
    TaskState,
)
from moorage_common.wire.moves import MoveView
from moorage_reconciler.instances.lifecycle import evacuation, links, volumes
from moorage_reconciler.instances.lifecycle.actions import owner_of
from moorage_reconciler.instances.lifecycle.deletion import why_deletion_waits
from moorage_reconciler.instances.lifecycle.evidence import GuestEvidence
from moorage_reconciler.instances.lifecycle.launch import other_copies
from moorage_reconciler.instances.lifecycle.move import MoveUnderWay
from moorage_reconciler.instances.lifecycle.power import power_state
from moorage_reconciler.instances.lifecycle.wishes import why_it_waits
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.model.consumer import CONSUMERS
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.group import GROUPS
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.instance import (
    ATTEMPTS_BY_INSTANCE,
    Event,
    Fault,
    Instance,
    attempts_of,
)
from moorage_reconciler.model.link import LINKS_BY_INSTANCE, OutsideLink
from moorage_reconciler.model.provider import PROVIDERS
from moorage_reconciler.model.token import Caller
from moorage_reconciler.model.wishes import HandMoveWish, MoveWish, VolumeWish
from moorage_reconciler.scheduling.words import some_of

_SHOWN_STAGES = {"receiving": "preparing", "watching": "confirming", "keeping": "confirming"}
_name_of = attrgetter("name")


class Viewer:
    def __init__(self, tracker: Tracker, fleet: FleetView, caller: Caller) -> None:
        self._tracker, self._fleet, self._is_admin = tracker, fleet, caller.is_admin
        self._now = tracker.ledger.clock()

    def view(self, instance: Instance) -> InstanceView:
        request, fleet = instance.request, self._fleet
        evidence = self._tracker.evidence(fleet, instance.id)
        networks, attached = (request.networks, request.volumes) if request else ((), ())
        is_busy = instance.deleting or instance.wish or instance.evacuation
        may_wait = is_busy or instance.status == "BUILD"
        group = fleet.get(GROUPS, instance.group) if instance.group else None
        fault = instance.fault if instance.status == "ERROR" else None
        view = InstanceView(
            id=instance.id,
            name=instance.name,
            project=instance.project,
            status=instance.status,
            task_state=self._task_state(instance),
            power_state=power_state(instance, evidence, self._now),
            fault=fault_view(fault, self._is_admin) if fault else None,
            launcher=instance.launcher,
            flavor=request.flavor.name if request else None,
            vcpus=instance.size.vcpus,
            ram_mb=instance.size.ram_mb,
            disk_gb=instance.size.disk_gb,
            image=request.image.name if request and request.image else None,
            networks=tuple(map(_name_of, networks)),
            macs=instance.macs if networks and instance.launcher == "moorage" else (),
            volumes=tuple(map(_name_of, attached)),
            placement_group=group.name if group else None,
            created_at=moment(instance.created_at),
            expires_at=moment(instance.expires_at) if instance.expires_at else None,
            note=self._why_it_waits(instance, evidence) if may_wait else None,
        )
        if instance.host:
            view = self._with_addresses(view, instance.host)
        view = self._with_actions(view, instance)
        if own := fleet.find(LINKS_BY_INSTANCE, instance.id):
            view = self._with_links(view, instance, own)
        return self._with_layout(view, instance) if self._is_admin and instance.host else view

    def deleted(self, instance: Instance) -> InstanceView:
        view = self.view(replace(instance, host=None, expires_at=None))
        return replace(view, status="DELETED", task_state=None, power_state="nostate", fault=None)

    def _with_links(
        self, view: InstanceView, instance: Instance, own: list[OutsideLink]
    ) -> InstanceView:
        ports = []
        for link in sorted((e for e in own if e.network and e.handle), key=lambda e: int(e.name)):
            addresses = link.addresses_on(instance.host)
            ports.append(PortView(link.handle, view.networks[int(link.name)], link.mac, addresses))
        wish = instance.wish
        is_let_go = isinstance(wish, VolumeWish) and volumes.is_let_go(instance, wish)
        note = None if is_let_go else view.note  # Its host has nothing left to do.
        if held_up := links.holdup(self._tracker.evidence(self._fleet, instance.id)):
            detail = f" ({held_up.detail})" if self._is_admin and held_up.detail else ""
            note = f"It waits for {held_up.reason}{detail}. {note or ''}".strip()
        elif instance.restored and instance.status != "BUILD" and (why := self._unheard(instance)):
            note = f"{why} {note or ''}".strip()
        elif instance.deleting and not note:
            note = "The instance goes once its ports and volumes are given back."
        given = [GuestAddress(ip, each.mac, "neutron") for each in ports for ip in each.addresses]
        others = (each for each in view.addresses if all(each.ip != e.ip for e in given))
        view = replace(view, addresses=(*given, *others), address_note=None) if given else view
        return replace(view, ports=tuple(ports), note=note)

    def _unheard(self, instance: Instance) -> str | None:
        evidence = self._tracker.evidence(self._fleet, instance.id)
        names = [host.name for e in evidence.unheard_hosts(instance) if (host := evidence.host(e))]
        if not names or all(each.step is None or each.is_ending for each in evidence.links):
            return None
        note = (
            "The database was restored, so its ports and volumes stay as they are until a host "
            "that may have the guest reports or is retired"
        )
        return f"{note}: {some_of(names)}." if self._is_admin else f"{note}."

    def _with_addresses(self, view: InstanceView, host: str) -> InstanceView:
        seen = self._tracker.reports.get(host)
        if self._tracker.evidence(self._fleet, view.id).is_lost(host, self._now):
            view = replace(view, host_silent=True)
        if seen and seen.addresses is None and view.id in seen.domains:
            return replace(view, address_note="The agent on its host is too old to find addresses.")
        found = seen and seen.addresses and seen.addresses.get(view.id)
        if not found:
            return view
        return replace(view, addresses=found.addresses, address_note=found.note or None)

    def _with_layout(self, view: InstanceView, instance: Instance) -> InstanceView:
        fleet = self._fleet
        host, claim = fleet.get(HOSTS, instance.host or ""), fleet.get(CONSUMERS, instance.id)
        if host is None:
            return view
        held = {
            provider.name: amounts
            for uuid, amounts in (claim.by_provider() if claim else {}).items()
            if (provider := fleet.get(PROVIDERS, uuid))
        }
        return replace(view, host=host.name, availability_zone=host.topology.zone, allocations=held)

    def _with_actions(self, view: InstanceView, instance: Instance) -> InstanceView:
        if wish := instance.wish:
            view = replace(view, action=ActionView(wish.id, wish.action, moment(wish.asked_at)))
        if isinstance(wish, MoveWish):
            view = replace(view, move=self._move_view(instance, wish))
        if isinstance(wish, HandMoveWish):
            view = replace(view, move=self._reservation_view(wish))
        if under_way := instance.evacuation:
            action = ActionView(under_way.id, evacuation.EVACUATE, moment(under_way.asked_at))
            view = replace(view, action=action, move=None)
        if last := instance.outcome:
            ending = last.result, last.message, last.detail if self._is_admin else None
            view = replace(
                view,
                last_action=ActionView(
                    last.id, last.action, moment(last.at), *ending, last.downtime_ms
                ),
            )
        return view

    def _move_view(self, instance: Instance, wish: MoveWish) -> MoveView:
        trip = wish.trip
        host = self._fleet.get(HOSTS, trip.to if trip else wish.to or "")
        to = host.name if host and self._is_admin else None
        if trip is None:
            return MoveView("queued", to=to)
        said = (each.task_progress for each in attempts_of(self._fleet, instance.id))
        sent = next((e.move.transfer for e in said if e and e.move and e.move.transfer), None)
        percent = 100 * sent.sent // (sent.sent + sent.remaining or 1) if sent else None
        return MoveView(_SHOWN_STAGES.get(trip.stage, trip.stage), trip.way, percent, to)

    def _reservation_view(self, wish: HandMoveWish) -> MoveView:
        view = MoveView("reserved", reserved_until=moment(wish.until))
        host = self._fleet.get(HOSTS, wish.to) if self._is_admin else None
        return replace(view, to=host.name, command=wish.command or None) if host else view

    def _task_state(self, instance: Instance) -> TaskState | None:
        if instance.deleting:
            return "deleting"
        if instance.status != "BUILD":
            return None
        attempt = owner_of(self._fleet.find(ATTEMPTS_BY_INSTANCE, instance.id))
        return (attempt and attempt.step) or "scheduling"

    def _why_it_waits(self, instance: Instance, evidence: GuestEvidence) -> str | None:
        if instance.evacuation:
            attempts = attempts_of(self._fleet, instance.id)
            why = evacuation.why_it_waits(instance.evacuation, attempts, evidence, self._now)
            return f"The evacuation is held up: {why}." if why else None
        if instance.deleting:
            attempts = self._fleet.find(ATTEMPTS_BY_INSTANCE, instance.id)
            return why_deletion_waits(instance, attempts, evidence, self._now)
        if isinstance(wish := instance.wish, MoveWish):
            attempts = attempts_of(self._fleet, instance.id)
            move = wish.trip and MoveUnderWay(
                instance, wish, wish.trip, attempts, evidence, self._now
            )
            held_up = move.why_it_waits() if move else None
            return f"The move is held up: {held_up.why}." if held_up else None
        if isinstance(instance.wish, HandMoveWish):
            return "It waits for an operator to move it."
        if instance.wish:
            attempts = attempts_of(self._fleet, instance.id)
            return why_it_waits(instance.wish, attempts, evidence, self._now, self._is_admin)
        if hosts := other_copies(instance, evidence):
            note = "Another host has a domain with its ID. Start that one, or undefine it"
        elif any(evidence.unheard_hosts(instance)) and not evidence.awaits_agents(self._now):
            hosts = list(evidence.unheard_hosts(instance))
            note = (
                "The launch was interrupted, and a host that may have started the guest is not "
                "reporting. It goes on once that host reports or is retired"
            )
        else:
            return None
        names = [host.name for each in hosts if (host := evidence.host(each))]
        return f"{note}: {some_of(names)}." if self._is_admin else f"{note}."


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def fault_view(fault: Fault, for_admin: bool) -> FaultView:
    detail = fault.detail if for_admin and fault.detail else None
    return FaultView(fault.code.value, fault.message, moment(fault.at), detail)


def event_view(event: Event, caller: Caller) -> EventView:
    view = EventView(moment(event.at), event.name, event.result, event.error)
    return replace(view, host=event.host, detail=event.detail) if caller.is_admin else view
