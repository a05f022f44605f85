"""Giving an instance to another project, with its claim, its quota and its volumes."""

from msgspec.structs import replace

from moorage_common.typed import as_uuid
from moorage_common.validation import did_you_mean
from moorage_common.wire.instances import InstanceView
from moorage_common.wire.owners import NewOwner
from moorage_reconciler.instances.apply import apply
from moorage_reconciler.instances.class_usage import ClassUsage
from moorage_reconciler.instances.lifecycle.actions import (
    Actions,
    AddEvent,
    RecordClaim,
    SaveInstance,
)
from moorage_reconciler.instances.quotas import check_quota
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.instances.views import Viewer
from moorage_reconciler.instances.wishes import Asking
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.model.catalogue import VOLUMES
from moorage_reconciler.model.consumer import totals
from moorage_reconciler.model.errors import NotFound
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.group import GROUPS
from moorage_reconciler.model.healing import FORMER_OWNERS, FormerOwner
from moorage_reconciler.model.instance import INSTANCES, Instance
from moorage_reconciler.model.journal import JOURNAL, JournalEntry, new_run_id
from moorage_reconciler.model.lookup import guest_uuid, project_meant, projects_in_use
from moorage_reconciler.model.plan import ConsumerEdit, Plan
from moorage_reconciler.model.token import Caller

GIVE = "change the owner"


async def set_owner(tracker: Tracker, caller: Caller, ref: str, wanted: NewOwner) -> InstanceView:
    def decide(draft: Draft) -> InstanceView:
        if (instance := draft.get(INSTANCES, uuid)) is None:
            message = (
                f"there is no instance {ref[:255]!r}; a domain is one once heal has adopted it"
            )
            raise NotFound(message)
        project = project_meant(draft, wanted.project)
        note = note_if_new(draft, project)
        if project != instance.project:
            asking = Asking(tracker, draft, caller, instance, GIVE)
            instance = give(asking, project, new_run_id(), leave_group=wanted.leave_group)
        return replace(Viewer(tracker, draft, caller).view(instance), note=note)

    await tracker.caught_up(as_uuid(ref))
    uuid = await tracker.ledger.run(guest_uuid(tracker.ledger.fleet, {}, ref[:255]))
    return await tracker.ledger.write(decide)


def note_if_new(fleet: FleetView, project: str) -> str | None:
    """Nothing registers a project, so a misspelt one cannot be refused."""
    if project in (known := projects_in_use(fleet)):
        return None
    return f"nothing else belongs to a project {project!r}{did_you_mean(project, known)}"


def give(
    asking: Asking, project: str, run: str, *, leave_group: bool = False, by: str = ""
) -> Instance:
    draft, old, evidence = asking.draft, asking.instance, asking.evidence
    asking.check_idle()
    if evidence.links:
        why = f"{evidence.links[0].label} belongs to {old.project} in another service"
        raise asking.refusal(why, "HAS_LINKS")
    if (group := draft.get(GROUPS, old.group or "")) and not leave_group:
        why = (
            f"it is in the placement group {group.name!r}, which stays with {old.project}; "
            "`moorage instance set --leave-group` takes it out"
        )
        raise asking.refusal(why, "IN_PLACEMENT_GROUP")
    amounts = totals(draft.summary(ClassUsage).rows_of(draft, old))
    check_quota(draft, evidence.config, project, old.size, amounts)
    new = _with_volumes(draft, replace(old, project=project, group=None))
    claim, who = evidence.claim, asking.caller.principal
    why = f"{old.name} goes from the project {old.project} to {project}{by}"
    why += f", and leaves the placement group {group.name}" if group else ""
    # A project reads only its own events, so each of the two gets one.
    start, end = (
        AddEvent(f"instance.owner.{e}", detail=f"{why} ({who})") for e in ("start", "end")
    )
    claiming: Actions = [RecordClaim(replace(claim, project=project))] if claim else []
    apply(draft, [start, SaveInstance(new), *claiming, end], evidence)
    # A Placement client's release leaves no trace of the owner.
    draft.put(FORMER_OWNERS, FormerOwner(new.id, project, new.user, draft.now))
    plan = Plan(consumers=(ConsumerEdit(new.id, claim, evidence.claim),) if claim else ())
    hosts = {host.id: host.name} if (host := evidence.host(new.host)) else {}
    entry = JournalEntry(draft.now, run, "transfer", who, why, plan, hosts, new.id, new.name)
    draft.append(JOURNAL, entry)
    return new


def _with_volumes(draft: Draft, instance: Instance) -> Instance:
    """No other instance can hold them, so they go with it."""
    if instance.request is None:
        return instance
    volumes = tuple(replace(each, project=instance.project) for each in instance.request.volumes)
    for listed in filter(None, (draft.get(VOLUMES, each.name) for each in volumes)):
        draft.put(VOLUMES, replace(listed, project=instance.project))
    return replace(instance, request=replace(instance.request, volumes=volumes))
