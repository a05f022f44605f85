"""Asking for instances, finding them and deleting them."""

import bisect

from msgspec.structs import replace

from moorage_common.typed import as_id, as_uuid, loose, name_meant
from moorage_common.validation import did_you_mean
from moorage_common.wire.base import FieldProblem
from moorage_common.wire.instances import (
    EventList,
    ExternalEvent,
    InstanceList,
    InstanceQuery,
    InstanceView,
    NewInstance,
)
from moorage_reconciler.access.permissions import may, require
from moorage_reconciler.instances import receipts
from moorage_reconciler.instances.apply import apply, record_request
from moorage_reconciler.instances.groups.service import find_group, group_called
from moorage_reconciler.instances.lifecycle.actions import AddEvent, SaveInstance
from moorage_reconciler.instances.quotas import check_project, check_quota
from moorage_reconciler.instances.request import Found, look_up, resolve
from moorage_reconciler.instances.scheduler import Scheduler
from moorage_reconciler.instances.sources import Asker, Sources, from_catalogue
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.instances.views import Viewer, event_view
from moorage_reconciler.ledger import bulk
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.ids import new_uuid
from moorage_reconciler.model.errors import Conflict, Forbidden, Invalid, NotFound
from moorage_reconciler.model.first_boot import SEEDS, InstanceSeed
from moorage_reconciler.model.fleet import FleetView, Steps
from moorage_reconciler.model.group import GROUPS
from moorage_reconciler.model.instance import (
    EVENTS,
    INSTANCES,
    INSTANCES_BY_GROUP,
    INSTANCES_BY_PROJECT,
    RECEIPTS,
    Instance,
)
from moorage_reconciler.model.lookup import find_host, new_name, projects_in_use
from moorage_reconciler.model.policy import Action, matches
from moorage_reconciler.model.steps import those_of
from moorage_reconciler.model.token import Caller
from moorage_reconciler.scheduling.shape import KnownShapes, Shape

_MOST_EVENTS = 1000


def find_instance(
    fleet: FleetView, caller: Caller, action: Action, project: str, ref: str
) -> Instance:
    """By ID or by a name that only one has, if the caller may do that to it."""
    instance = fleet.get(INSTANCES, as_id(ref))
    if instance is None or instance.project != project:
        own, any_case = (
            fleet.find(INSTANCES_BY_PROJECT, project),
            action is not Action.DELETE_INSTANCE,
        )
        meant = name_meant(ref, (each.name for each in own), any_case=any_case)
        named = [each for each in own if each.name == meant]
        if not named:
            raise NotFound(f"there is no instance {ref[:255]!r}")
        instance = named[0]
        if len(named) > 1:
            require(caller, action, instance.name)
            message = f"{len(named)} instances are named {ref!r}; give an ID"
            raise Conflict(message, code="AMBIGUOUS_NAME")
    require(caller, action, instance.name, instance.id)
    return instance


class InstanceService:
    def __init__(
        self, tracker: Tracker, sources: Sources | None = None, scheduler: Scheduler | None = None
    ) -> None:
        self._scheduler = scheduler
        self._sources = sources or from_catalogue(tracker.ledger)
        self._shapes = KnownShapes()
        self._ledger = tracker.ledger
        self._tracker = tracker

    async def create(
        self,
        caller: Caller,
        project: str,
        wanted: NewInstance,
        key: str | None,
        token: str | None = None,
    ) -> InstanceView:
        """`token` is the caller's, if Keystone issued it."""
        check_project(project)
        digest = receipts.digest_of(wanted) if key else ""
        wanted = replace(wanted, name=new_name(wanted.name))
        require(caller, Action.CREATE_INSTANCE, wanted.name)
        if known := receipts.replayed(self._ledger.fleet, project, key, digest):
            return Viewer(self._tracker, self._ledger.fleet, caller).view(known)
        found = await look_up(self._sources, Asker(project, token), wanted)

        def decide(draft: Draft) -> InstanceView:
            viewer = Viewer(self._tracker, draft, caller)
            if instance := receipts.replayed(draft, project, key, digest):
                return viewer.view(instance)
            instance, shape = self._record(draft, caller, project, wanted, found)
            receipts.keep(draft, project, key, digest, instance.id)
            accepted = viewer.view(instance)
            if self._scheduler:
                self._scheduler.place_at_once(draft, instance, shape)
            return accepted

        await self._tracker.update_hosts()
        return await self._ledger.write(decide)

    async def get(self, caller: Caller, project: str, ref: str) -> InstanceView:
        await self._tracker.caught_up(as_uuid(ref))
        fleet = self._ledger.fleet
        instance = find_instance(fleet, caller, Action.GET_INSTANCE, project, ref)
        return Viewer(self._tracker, fleet, caller).view(instance)

    async def page(self, caller: Caller, project: str | None, query: InstanceQuery) -> InstanceList:
        """Without a project, those of every project."""
        await self._tracker.caught_up()
        return await self._ledger.run(self._page(self._ledger.fleet, caller, project, query))

    async def delete(self, caller: Caller, project: str, ref: str) -> InstanceView:
        def decide(draft: Draft) -> InstanceView:
            instance = find_instance(draft, caller, Action.DELETE_INSTANCE, project, ref)
            # Asked again, it is ordered again: the guest may have moved, or its host may obey now.
            doomed = replace(instance, deleting=True, delete_ordered=False)
            self._change(draft, doomed, None if instance.deleting else "instance.delete.start")
            self._tracker.advance(instance.id, draft)
            viewer, left = Viewer(self._tracker, draft, caller), draft.get(INSTANCES, instance.id)
            return viewer.view(left) if left else viewer.deleted(instance)

        await self._tracker.caught_up(as_uuid(ref))
        return await self._ledger.write(decide)

    async def events(self, caller: Caller, project: str, ref: str) -> EventList:
        """Those of a deleted instance remain, under its ID."""
        await self._tracker.caught_up(as_uuid(ref))
        try:
            id = find_instance(self._ledger.fleet, caller, Action.GET_INSTANCE, project, ref).id
            missing = None
        except NotFound as error:
            id, missing = as_id(ref), error
            if not (as_uuid(id) and may(caller, Action.GET_INSTANCE, id)):
                raise
        entries = await self._ledger.read_log(EVENTS, [id], _MOST_EVENTS)
        events = [event for _, event in reversed(entries) if event.project == project]
        if missing and not events:
            raise missing
        return EventList(tuple(event_view(each, caller) for each in events))

    async def post_event(self, project: str, ref: str, event: ExternalEvent) -> None:
        def decide(draft: Draft) -> None:
            instance = find_instance(draft, _ANYTHING, Action.GET_INSTANCE, project, ref)
            networks = [n.name for n in instance.request.networks] if instance.request else []
            network = event.network and name_meant(event.network, networks)
            if event.network and not network:
                message = f"the instance is not on a network {event.network!r}"
                raise Invalid(message, fields=[FieldProblem("network", message)])
            plugged = {*instance.plugged, *([network] if network else networks)}
            if instance.status == "BUILD" and plugged != set(instance.plugged):
                self._change(draft, replace(instance, plugged=tuple(sorted(plugged))), event.event)

        await self._ledger.write(decide)

    async def tidy(self) -> None:
        """Trim the events, and forget the idempotency keys that are spent."""
        spent = await self._ledger.run(receipts.spent(self._ledger.fleet, self._ledger.clock()))
        await bulk.write_each(self._ledger, spent, lambda draft, key: draft.delete(RECEIPTS, key))
        await bulk.trim(self._ledger, EVENTS, self._tracker.config().events)

    def _record(
        self, draft: Draft, caller: Caller, project: str, wanted: NewInstance, found: Found
    ) -> tuple[Instance, Shape]:
        request, shape, seed = resolve(draft, project, wanted, found, self._shapes)
        group = None
        if ref := wanted.placement_group:
            group = find_group(draft, caller, Action.USE_GROUP, project, ref).id
        check_quota(draft, self._tracker.config(), project, shape.size, shape.each)
        instance = Instance(
            new_uuid(),
            project,
            wanted.name,
            "BUILD",
            group,
            user=caller.principal[:255] or project,
            launcher=wanted.launcher,
            request=request,
            size=shape.size,
            created_at=draft.now,
        )
        record_request(draft, instance)
        if request.has_seed:
            draft.put(SEEDS, InstanceSeed(instance.id, seed))
        return instance, shape

    def _change(self, draft: Draft, wanted: Instance, event: str | None) -> None:
        events = [AddEvent(event)] if event else []
        apply(draft, [SaveInstance(wanted), *events], self._tracker.evidence(draft, wanted.id))

    def _page(
        self, fleet: FleetView, caller: Caller, project: str | None, query: InstanceQuery
    ) -> Steps[InstanceList]:
        micros, _, after_id = (query.marker or "0_").partition("_")
        after = int(micros), after_id
        first: list[Instance] = []
        among, note = _among(fleet, caller, project, query.placement_group)
        name, id = query.name and loose(query.name), query.name and as_id(query.name)
        if query.name:
            among = yield from those_of(among, lambda e: loose(e.name) == name or e.id == id)
            name = name_meant(query.name, (each.name for each in among))
        like = query.name_like and query.name_like.strip().casefold()
        if query.host and not caller.is_admin:  # Before the lookup, which would tell what exists.
            raise Forbidden("only an administrator can list by host")
        host = query.host and find_host(fleet, query.host).id
        for position, each in enumerate(among):
            named = query.name is None or each.name == name or each.id == id
            named &= like is None or matches(like, each.name.casefold())
            wanted = named and query.status in (None, each.status) and host in (None, each.host)
            wanted = wanted and after < _place(each)
            wanted = wanted and (len(first) <= query.limit or _place(each) < _place(first[-1]))
            if wanted and may(caller, Action.LIST_INSTANCES, each.name, each.id):
                bisect.insort(first, each, key=_place)
                del first[query.limit + 1 :]
            if wanted or position % 500 == 0:
                yield
        viewer, views = Viewer(self._tracker, fleet, caller), list[InstanceView]()
        for each in first[: query.limit]:
            views.append(viewer.view(each))
            yield
        if len(first) > query.limit:
            return InstanceList(tuple(views), "{}_{}".format(*_place(first[-2])))
        return InstanceList(tuple(views), None, None if views else note)


_ANYTHING = Caller("moorage", None, frozenset(["admin"]))


def _place(instance: Instance) -> tuple[int, str]:
    return int(instance.created_at * 1e6), instance.id


def _among(
    fleet: FleetView, caller: Caller, project: str | None, group_ref: str | None
) -> tuple[list[Instance], str | None]:
    """Those of a project or a group, and a note if there is no such thing."""
    if group_ref is None:
        if project is None:
            return list(fleet.all(INSTANCES)), None
        own = list(fleet.find(INSTANCES_BY_PROJECT, project))
        if own or not caller.is_admin or project in (known := projects_in_use(fleet)):
            return own, None
        return own, f"nothing belongs to a project {project!r}{did_you_mean(project, known)}"
    if project is not None:
        groups = [group] if (group := group_called(fleet, project, group_ref)) else []
    else:
        name, id = name_meant(group_ref, (e.name for e in fleet.all(GROUPS))), as_id(group_ref)
        groups = [each for each in fleet.all(GROUPS) if each.name == name or each.id == id]
    members = [each for group in groups for each in fleet.find(INSTANCES_BY_GROUP, group.id)]
    return members, None if groups else f"there is no placement group {group_ref!r}"
