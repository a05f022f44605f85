"""Hosts: the provider trees that an agent manages."""

import uuid
from typing import Any

from moorage_common.wire.tree import HostTree
from moorage_reconciler.model.table import Index, Record, Table

_NAMESPACE = uuid.UUID("5b0e7d0c-6f0b-4c55-9d0b-2f1c3a8e6b41")


class Host(Record, frozen=True):
    id: str
    name: str
    root: str
    """The UUID of its root provider."""
    tree: HostTree
    """The wanted tree as last applied. What the ledger holds beyond it is not discovery's."""
    providers: dict[str, str]
    """The UUID of each provider in `tree`, by key."""
    pool: str | None = None
    """The UUID of the sharing provider that holds its guests' disks."""
    disabled: bool = False


def provider_uuid(host_id: str, key: str) -> str:
    return str(uuid.uuid5(_NAMESPACE, f"{host_id}/{key}"))


HOSTS = Table("host", Host, key=lambda host: host.id)
HOSTS_BY_NAME = Index(HOSTS, lambda host: (host.name,))
HOSTS_BY_ROOT = Index(HOSTS, lambda host: (host.root,))

HOST_TABLES: tuple[Table[Any], ...] = (HOSTS,)
