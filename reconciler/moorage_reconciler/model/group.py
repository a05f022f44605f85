"""Placement groups. A group is a rule; its members are the instances that point to it."""

from moorage_common.wire.groups import Level, Satisfaction, Strategy
from moorage_reconciler.model.consumer import CONSUMERS
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.instance import INSTANCES_BY_GROUP, Instance
from moorage_reconciler.model.table import Index, Record, Table


class Group(Record, frozen=True):
    id: str
    project: str
    name: str
    strategy: Strategy
    level: Level
    satisfaction: Satisfaction
    created_at: float
    display_name: str | None = None
    tags: dict[str, str] = {}


def has_failed(fleet: FleetView, instance: Instance) -> bool:
    """An instance in ERROR that holds nothing is nowhere, and never will be."""
    return instance.status == "ERROR" and fleet.get(CONSUMERS, instance.id) is None


def members_of(fleet: FleetView, group: Group) -> list[Instance]:
    found = fleet.find(INSTANCES_BY_GROUP, group.id)
    return [each for each in found if not has_failed(fleet, each)]


def name_key(project: str, name: str) -> str:
    return f"{project}\0{name}"


GROUPS = Table("placement_group", Group, key=lambda group: group.id)
GROUPS_BY_PROJECT = Index(GROUPS, lambda group: (group.project,))
GROUPS_BY_NAME = Index(GROUPS, lambda group: (name_key(group.project, group.name),))
