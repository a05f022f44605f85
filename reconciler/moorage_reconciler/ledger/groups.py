"""Holding strict placement groups inside the transaction of any claim."""

from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.model.consumer import Consumer
from moorage_reconciler.model.errors import Conflict
from moorage_reconciler.model.group import GROUPS
from moorage_reconciler.model.instance import INSTANCES
from moorage_reconciler.planning.groups import SpreadRule, places_of


class GroupViolated(Conflict):
    code = "PLACEMENT_GROUP_VIOLATED"


def check_group(draft: Draft, before: Consumer | None, claim: Consumer) -> None:
    """Call it once the whole write is in the draft, so that two members can swap places."""
    instance = draft.get(INSTANCES, claim.uuid)
    group = draft.get(GROUPS, instance.group) if instance and instance.group else None
    if group is None or group.satisfaction != "strict":
        return
    rule = SpreadRule(draft, group, claim.uuid)
    already = places_of(draft, before.allocations if before else ())
    for place in places_of(draft, claim.allocations):
        if reason := rule.why_not(place, already):
            raise GroupViolated(f"instance {claim.uuid} cannot go there: {reason}")
