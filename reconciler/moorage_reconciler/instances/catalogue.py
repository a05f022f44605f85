"""Adding to the catalogue and taking from it. An instance keeps its own copy of what it named."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from moorage_common.typed import name_meant
from moorage_common.validation import did_you_mean
from moorage_common.wire.base import FieldProblem
from moorage_common.wire.catalogue import NewFlavor, NewVolume
from moorage_reconciler.access.permissions import may
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.catalogue import FLAVORS, VOLUMES, Flavor, Volume
from moorage_reconciler.model.errors import Conflict, Invalid, NotFound
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.instance import INSTANCES_BY_VOLUME
from moorage_reconciler.model.lookup import (
    host_names,
    lookup_entry,
    lookup_host,
    new_name,
    project_meant,
)
from moorage_reconciler.model.policy import Action
from moorage_reconciler.model.table import Table
from moorage_reconciler.model.token import Caller
from moorage_reconciler.scheduling.new_flavor import checked_flavor, spec_problems

R = TypeVar("R")

_MOST_SPECS_READ = 128


class Catalogue:
    def __init__(self, ledger: Ledger, replaced: Mapping[str, str]) -> None:
        """`replaced` has the service that takes the place of a table, by the table's name."""
        self._ledger, self._replaced = ledger, replaced

    def visible(self, caller: Caller, table: Table[R]) -> list[R]:
        entries = sorted(self._ledger.fleet.all(table), key=table.key)
        return [each for each in entries if _may_see(caller, table, each)]

    def get(self, caller: Caller, table: Table[R], name: str) -> R:
        entry = self._ledger.fleet.get(table, name)
        if entry is not None and _may_see(caller, table, entry):
            return entry
        visible = {table.key(each): each for each in self.visible(caller, table)}
        if (meant := name_meant(name, visible)) is None:
            raise _unknown(table, name, visible)
        return visible[meant]

    async def add(self, table: Table[R], entry: R) -> R:
        self._check_used(table)
        return await self._ledger.write(lambda draft: _add(draft, table, entry))

    def _check_used(self, table: Table[Any]) -> None:
        if service := self._replaced.get(table.name):
            message = f"this site takes its {table.name}s from {service}; create it there"
            raise Conflict(message, code="NOT_THE_SOURCE")

    async def add_flavor(self, wanted: NewFlavor) -> Flavor:
        specs = {key: str(value) for key, value in wanted.extra_specs.items()}
        flavor = Flavor(new_name(wanted.name), wanted.vcpus, wanted.ram_mb, wanted.disk_gb, specs)
        return await self.add(FLAVORS, checked_flavor(flavor))

    async def add_volume(self, wanted: NewVolume) -> Volume:
        def decide(draft: Draft) -> Volume:
            hosts = _host_ids(draft, wanted.hosts)
            source = new_name(wanted.pool, "pool"), new_name(wanted.volume, "volume")
            project = project_meant(draft, wanted.project)
            volume = Volume(new_name(wanted.name), project, *source, hosts)
            for other in draft.all(VOLUMES):
                if other.name != volume.name and _same_storage(volume, other):
                    message = f"volume {other.name!r} is already that volume of that pool"
                    raise Conflict(message, code="ALREADY_EXISTS")
            return _add(draft, VOLUMES, volume)

        self._check_used(VOLUMES)
        return await self._ledger.write(decide)

    async def remove(self, table: Table[Any], typed: str) -> None:
        def decide(draft: Draft) -> None:
            if (entry := lookup_entry(draft, table, typed, any_case=False)) is None:
                raise _unknown(table, typed, map(table.key, draft.all(table)))
            name = table.key(entry)
            if table is VOLUMES and (holder := draft.find_one(INSTANCES_BY_VOLUME, name)):
                message = f"volume {name!r} is attached to instance {holder.id}"
                raise Conflict(message, code="VOLUME_IN_USE")
            draft.delete(table, name)

        await self._ledger.write(decide)


def find_entry(fleet: FleetView, table: Table[R], name: str) -> R:
    """For a request that names it."""
    if (found := lookup_entry(fleet, table, name)) is None:
        hint = did_you_mean(name, map(table.key, fleet.all(table)))
        raise Invalid(f"there is no {table.name} {name!r}{hint}")
    return found


def check_flavor_fields(fields: Mapping[str, object]) -> None:
    """So that bad extra specs are listed beside fields of the wrong type."""
    given = fields.get("extraSpecs")
    try:
        msgspec.convert(fields, NewFlavor)
    except msgspec.ValidationError:
        pairs = list(given.items())[:_MOST_SPECS_READ] if isinstance(given, dict) else []
        problems = spec_problems(
            {k[:255]: str(v)[:255] for k, v in pairs if isinstance(v, str | int)}
        )
        raise Invalid("the flavor is not valid", fields=problems) from None


def check_image_fields(fields: Mapping[str, object]) -> None:
    """A URL that no host could parse would otherwise fail only at the first launch."""
    url = fields.get("url")
    if isinstance(url, str) and url.startswith(("http://", "https://")):
        try:
            parts = urlsplit(url)
            usable = bool(parts.hostname) and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            problem = FieldProblem("url", "its host or its port is not valid")
            raise Invalid(f"url: {problem.message}", fields=[problem])


def _may_see(caller: Caller, table: Table[R], entry: R) -> bool:
    if caller.is_admin:
        return True
    foreign = isinstance(entry, Volume) and entry.project != caller.project
    return not foreign and may(caller, Action.GET_CATALOGUE, table.key(entry))


def _add(draft: Draft, table: Table[R], entry: R) -> R:
    if draft.get(table, table.key(entry)) is not None:
        message = f"{table.name} {table.key(entry)!r} already exists"
        raise Conflict(message, code="ALREADY_EXISTS")
    draft.put(table, entry)
    return entry


def _unknown(table: Table[Any], name: str, known: Iterable[str]) -> NotFound:
    return NotFound(f"there is no {table.name} {name[:255]!r}{did_you_mean(name[:255], known)}")


def _host_ids(fleet: FleetView, names: tuple[str, ...]) -> tuple[str, ...]:
    ids = []
    for position, name in enumerate(names):
        host = lookup_host(fleet, name)
        if host is None:
            hint = did_you_mean(name, host_names(fleet))
            message = f"there is no host {name!r}{hint}"
            raise Invalid(message, fields=[FieldProblem(f"hosts[{position}]", message)])
        ids.append(host.id)
    return tuple(dict.fromkeys(ids))


def _same_storage(one: Volume, other: Volume) -> bool:
    apart = one.hosts and other.hosts and set(one.hosts).isdisjoint(other.hosts)
    return (one.pool, one.volume) == (other.pool, other.volume) and not apart
