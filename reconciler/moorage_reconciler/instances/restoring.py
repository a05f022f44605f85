"""Marking what a backup has under way. It has long gone on, in ways that the backup does not say.

Any start may follow a restore, so every start is careful. One that is known to can be more so,
at a price that an ordinary restart must not pay: waiting even for hosts that were out of service.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from moorage_reconciler.ledger import codec, loading
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.instance import INSTANCES
from moorage_reconciler.model.link import LINKS
from moorage_reconciler.model.table import Changes
from moorage_reconciler.model.tables import TABLES
from moorage_reconciler.store.base import Batch, Store


def mark_restored(backup: Store) -> None:
    """Give it a copy. It also raises if any record cannot be read."""
    if batch := Batch(dict(_marked(loading.load(backup, TABLES)))):
        backup.commit(batch)


def _marked(stored: Changes) -> Iterator[tuple[tuple[str, str], str]]:
    with_steps = {each.instance for each in stored[LINKS].values() if each.step}
    for id, instance in stored[INSTANCES].items():
        is_launching = instance.status == "BUILD" and instance.launcher == "moorage"
        is_busy = instance.wish or instance.evacuation or id in with_steps
        if is_launching or (is_busy and instance.has_links):
            yield (INSTANCES.name, id), codec.encode(replace(instance, restored=True))
    for id, host in stored[HOSTS].items():
        if host.fenced:
            doubted = replace(host, fenced=replace(host.fenced, restored=True))
            yield (HOSTS.name, id), codec.encode(doubted)
