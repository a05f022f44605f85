"""What commits that another reconciler made do to the fleet, at a cost that follows their size."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from moorage_reconciler.ledger import codec
from moorage_reconciler.model.consumer import CONSUMERS, Allocation
from moorage_reconciler.model.fleet import Fleet
from moorage_reconciler.model.provider import PROVIDERS
from moorage_reconciler.model.table import Changes
from moorage_reconciler.model.unbooked import UNBOOKED, UNBOOKED_BY_PROVIDER

_Shifts = defaultdict[str, Counter[str]]


def changes_of(fleet: Fleet, stored: Mapping[tuple[str, str], str | None]) -> Changes:
    """`stored` has the last body of each row that the commits wrote."""
    tables = {table.name: table for table in (*fleet.tables, UNBOOKED)}
    changes: Changes = {}
    stamps: dict[str, str] = {}
    for (kind, key), body in stored.items():
        if table := tables.get(kind):
            record = body and table.from_store(*codec.decode(table.record, [body]))
            changes.setdefault(table, {})[table.key(record) if record else key] = record
        elif kind == codec.STAMP and body:
            stamps[key] = body
    used: _Shifts = defaultdict(Counter)
    unbooked: _Shifts = defaultdict(Counter)
    for uuid, new in changes.get(CONSUMERS, {}).items():
        old = fleet.get(CONSUMERS, uuid)
        _shift(used, old.allocations if old else (), new.allocations if new else ())
    for root, new in changes.get(UNBOOKED, {}).items():
        counted = fleet.get(UNBOOKED, root)
        _shift(unbooked, counted.rows if counted else (), new.rows if new else ())

    providers = changes.get(PROVIDERS, {})
    for uuid in dict.fromkeys([*providers, *stamps, *used, *unbooked]):
        before = fleet.get(PROVIDERS, uuid)
        if (provider := providers.get(uuid, before)) is None:
            continue
        if uuid in stamps:
            [stamp] = codec.decode(codec.Stamp, [stamps[uuid]])
            provider = replace(provider, generation=stamp.generation, updated_at=stamp.updated_at)
        providers[provider.uuid] = replace(
            provider,
            used=_shifted(before.used if before else {}, used.get(uuid)),
            unbooked=_shifted(
                before.unbooked if before else _unbooked_on(fleet, uuid), unbooked.get(uuid)
            ),
        )
    return changes | {PROVIDERS: providers} if providers else changes


def _shift(shifts: _Shifts, old: Iterable[Allocation], new: Iterable[Allocation]) -> None:
    for sign, rows in ((-1, old), (1, new)):
        for row in rows:
            shifts[row.provider][row.resource_class] += sign * row.amount


def _shifted(amounts: dict[str, int], shift: Counter[str] | None) -> dict[str, int]:
    if not shift:
        return amounts
    summed = amounts | {name: amounts.get(name, 0) + amount for name, amount in shift.items()}
    return {name: amount for name, amount in summed.items() if amount}


def _unbooked_on(fleet: Fleet, provider: str) -> dict[str, int]:
    """For one that is put back: a pool has rows from hosts that did not change."""
    shifts: _Shifts = defaultdict(Counter)
    for each in fleet.find(UNBOOKED_BY_PROVIDER, provider):
        _shift(shifts, (), each.rows)
    return dict(shifts[provider])
