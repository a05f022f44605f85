"""Instances: guests as their project sees them. An instance's ID is its consumer's UUID."""

from typing import Any, Literal

from moorage_reconciler.model.table import Index, Record, Table

Status = Literal["BUILD", "RESERVED", "ACTIVE", "ERROR"]


class Instance(Record, frozen=True):
    id: str
    project: str
    name: str
    status: Status
    group: str | None = None
    """The ID of its placement group."""


INSTANCES = Table("instance", Instance, key=lambda instance: instance.id)
INSTANCES_BY_GROUP = Index(INSTANCES, lambda each: (each.group,) if each.group else ())

LAUNCH_TABLES: tuple[Table[Any], ...] = (INSTANCES,)
