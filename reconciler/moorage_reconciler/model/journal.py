"""The journal: what was reshaped or repaired, by whom and why."""

import uuid
from collections.abc import Iterator

from moorage_reconciler.model.host import Host
from moorage_reconciler.model.plan import Plan
from moorage_reconciler.model.table import Log, Record


class JournalEntry(Record, frozen=True):
    at: float
    run: str
    """Shared by the entries of one heal run, undo or reshape."""
    action: str
    """What was done, in a word: `reshape`, `release`, `adopt`, `retire`."""
    who: str
    why: str
    plan: Plan
    """As applied, with the generations that it produced."""
    hosts: dict[str, str] = {}
    """The hosts concerned: their names at the time, by ID."""
    guest: str | None = None
    """Whom it is about, even if no claim changed."""
    guest_name: str | None = None
    """If it is about one guest, which may be gone by the time this is read."""


def _subjects(entry: JournalEntry) -> Iterator[str]:
    yield f"run:{entry.run}"
    yield from (f"host:{each}" for each in (*entry.hosts, *entry.hosts.values()))
    guests = dict.fromkeys([*(edit.uuid for edit in entry.plan.consumers), entry.guest])
    yield from (f"consumer:{uuid}" for uuid in guests if uuid)


JOURNAL = Log("journal", JournalEntry, _subjects)


def new_run_id() -> str:
    """Short enough to type."""
    return uuid.uuid4().hex[:12]


def host_entry(at: float, host: Host, plan: Plan, action: str, who: str, why: str) -> JournalEntry:
    """A change to one host, as a run of its own."""
    return JournalEntry(at, new_run_id(), action, who, why, plan, {host.id: host.name})
