"""Creating, reading, changing and deleting placement groups."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from msgspec import UNSET
from msgspec.structs import asdict, replace

from moorage_common.typed import as_id, as_uuid, name_meant
from moorage_common.wire.base import FieldProblem
from moorage_common.wire.groups import GroupList, GroupPage, GroupPatch, GroupView, NewGroup
from moorage_reconciler.access.permissions import may, require, require_some
from moorage_reconciler.instances.groups.status import guarantee_of, violation_of
from moorage_reconciler.ledger.bulk import write_each
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.ids import new_uuid
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.errors import Conflict, NotFound, Refused
from moorage_reconciler.model.fleet import FleetView, Steps
from moorage_reconciler.model.group import (
    GROUPS,
    GROUPS_BY_NAME,
    GROUPS_BY_PROJECT,
    Group,
    has_failed,
    members_of,
    name_key,
)
from moorage_reconciler.model.instance import INSTANCES, INSTANCES_BY_GROUP, Instance
from moorage_reconciler.model.policy import Action
from moorage_reconciler.model.spread import whereabouts
from moorage_reconciler.model.token import Caller


def group_called(
    fleet: FleetView, project: str, ref: str, *, any_case: bool = True
) -> Group | None:
    group = fleet.get(GROUPS, as_id(ref))
    if group and group.project == project:
        return group
    if group := fleet.find_one(GROUPS_BY_NAME, name_key(project, ref)):
        return group
    names = (each.name for each in fleet.find(GROUPS_BY_PROJECT, project))
    name = name_meant(ref, names, any_case=any_case)
    return fleet.find_one(GROUPS_BY_NAME, name_key(project, name)) if name else None


def find_group(fleet: FleetView, caller: Caller, action: Action, project: str, ref: str) -> Group:
    """By ID or by name, if the caller may do that to it."""
    if (
        group := group_called(fleet, project, ref, any_case=action is not Action.DELETE_GROUP)
    ) is None:
        raise NotFound(f"there is no placement group {ref[:255]!r}")
    require(caller, action, group.name, group.id)
    return group


class GroupService:
    """Its callers have checked the fields with `check_group_fields`."""

    def __init__(self, ledger: Ledger, caught_up: Callable[[], Awaitable[None]]) -> None:
        """`caught_up` waits until the instances reflect what hosts have reported."""
        self._ledger = ledger
        self._caught_up = caught_up

    async def create(self, caller: Caller, project: str, wanted: NewGroup) -> GroupView:
        require(caller, Action.CREATE_GROUP, wanted.name)
        if wanted.adopt_instance_ids:
            require_some(caller, Action.ADOPT_INSTANCE)
            await self._caught_up()
        fields = asdict(wanted)
        del fields["adopt_instance_ids"]
        group = Group(new_uuid(), project, created_at=self._ledger.clock(), **fields)

        def decide(draft: Draft) -> GroupView:
            if group_called(draft, project, group.name, any_case=False):
                message = f"the project already has a placement group {group.name!r}"
                raise Conflict(message, code="ALREADY_EXISTS")
            draft.put(GROUPS, group)
            _adopt_all(draft, caller, group, wanted.adopt_instance_ids)
            return view_of(draft, group)

        return await self._ledger.write(decide)

    async def get(self, caller: Caller, project: str, ref: str) -> GroupView:
        await self._caught_up()
        fleet = self._ledger.fleet
        return view_of(fleet, find_group(fleet, caller, Action.GET_GROUP, project, ref))

    async def page(self, caller: Caller, project: str, page: GroupPage) -> GroupList:
        await self._caught_up()
        fleet = self._ledger.fleet
        found = [
            each
            for each in sorted(fleet.find(GROUPS_BY_PROJECT, project), key=lambda each: each.name)
            if each.name > page.marker and may(caller, Action.LIST_GROUPS, each.name, each.id)
        ]
        views = await self._ledger.run(_views(fleet, found[: page.limit]))
        return GroupList(tuple(views), views[-1].name if len(found) > page.limit else None)

    async def update(self, caller: Caller, project: str, ref: str, patch: GroupPatch) -> GroupView:
        given = {name: value for name, value in asdict(patch).items() if value is not UNSET}

        def decide(draft: Draft) -> GroupView:
            group = replace(find_group(draft, caller, Action.UPDATE_GROUP, project, ref), **given)
            draft.put(GROUPS, group)
            return view_of(draft, group)

        return await self._ledger.write(decide)

    async def delete(self, caller: Caller, project: str, ref: str) -> None:
        def empty_group(fleet: FleetView) -> Group:
            group = find_group(fleet, caller, Action.DELETE_GROUP, project, ref)
            if members := members_of(fleet, group):
                raise Conflict(
                    f"placement group {group.name!r} still has members ({len(members)})",
                    code="PLACEMENT_GROUP_NOT_EMPTY",
                )
            return group

        def decide(draft: Draft) -> None:
            group = empty_group(draft)
            for failed in draft.find(INSTANCES_BY_GROUP, group.id):
                _let_go(draft, failed)
            draft.delete(GROUPS, group.id)

        await self._caught_up()
        fleet = self._ledger.fleet
        # Failed launches can be thousands, too many for the write that deletes the group.
        await write_each(
            self._ledger, fleet.find(INSTANCES_BY_GROUP, empty_group(fleet).id), _let_go
        )
        await self._ledger.write(decide)


def _let_go(draft: Draft, failed: Instance) -> None:
    now = draft.get(INSTANCES, failed.id)
    if now and now.group == failed.group and has_failed(draft, now):
        draft.put(INSTANCES, replace(now, group=None))


def _adopt_all(draft: Draft, caller: Caller, group: Group, ids: tuple[str, ...]) -> None:
    """The first refusal gives the status, and lists every instance that cannot be adopted."""
    refusals: dict[str, Refused] = {}
    for position, instance_id in enumerate(ids):
        try:
            _adopt(draft, caller, group, instance_id)
        except Refused as refusal:
            refusals[f"adoptInstanceIds[{position}]"] = refusal
    if first := next(iter(refusals.values()), None):
        fields = [FieldProblem(path, each.body.message) for path, each in refusals.items()]
        raise type(first)(first.body.message, code=first.body.code, fields=fields)


def _adopt(draft: Draft, caller: Caller, group: Group, instance_id: str) -> None:
    instance = draft.get(INSTANCES, as_id(instance_id))
    if instance is None or instance.project != group.project:
        hint = "" if as_uuid(instance_id) else "; adoptInstanceIds takes IDs, not names"
        raise NotFound(f"there is no instance {instance_id[:80]!r}{hint}")
    require(caller, Action.ADOPT_INSTANCE, instance.name, instance.id)
    if instance.group not in (None, group.id):
        message = f"instance {instance.id} is in another placement group"
        raise Conflict(message, code="ALREADY_IN_GROUP")
    if has_failed(draft, instance):
        raise Conflict(f"instance {instance.id} has failed and runs nowhere")
    draft.put(INSTANCES, replace(instance, group=group.id))


def _views(fleet: FleetView, groups: list[Group]) -> Steps[list[GroupView]]:
    views = []
    for group in groups:
        views.append(view_of(fleet, group))
        yield
    return views


def view_of(fleet: FleetView, group: Group) -> GroupView:
    members = whereabouts(fleet, group)
    stored = asdict(group)
    stored["created_at"] = datetime.fromtimestamp(group.created_at, UTC)
    return GroupView(
        **stored,
        members=tuple(sorted(members)),
        guarantee=guarantee_of(fleet, group, members) or UNSET,
        violation=violation_of(fleet, group, members) or UNSET,
    )
