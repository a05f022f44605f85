"""Finding the record that a person means, from what they typed."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from moorage_common.typed import as_id, as_uuid, loose, name_meant
from moorage_common.validation import did_you_mean
from moorage_common.wire.base import FieldProblem
from moorage_reconciler.model.catalogue import QUOTAS, USAGES, VOLUMES
from moorage_reconciler.model.errors import Conflict, Invalid, NotFound
from moorage_reconciler.model.evidence import HostEvidence
from moorage_reconciler.model.first_boot import SSH_KEYS
from moorage_reconciler.model.fleet import FleetView, Steps
from moorage_reconciler.model.group import GROUPS
from moorage_reconciler.model.host import HOSTS, HOSTS_BY_NAME, HOSTS_BY_ROOT, Host
from moorage_reconciler.model.instance import INSTANCES
from moorage_reconciler.model.provider import PROVIDERS, PROVIDERS_BY_NAME, Provider
from moorage_reconciler.model.table import Index, Table
from moorage_reconciler.model.token import TOKENS

R = TypeVar("R")
N = TypeVar("N", Host, Provider)

_MOST_LISTED = 5
_MOST_SUGGESTED_FROM = 5000
_GUESTS_PER_STEP = 1000
_HOSTS_BY_LOOSE_NAME = Index(HOSTS, lambda each: (loose(each.name),))
_PROVIDERS_BY_LOOSE_NAME = Index(PROVIDERS, lambda each: (loose(each.name),))


def new_name(typed: str, field: str = "name") -> str:
    """Spaces at the ends of a name are a slip, and no listing would show them."""
    if not typed.strip():
        problem = FieldProblem(field, "expected more than spaces")
        raise Invalid(f"{field}: {problem.message}", fields=[problem])
    return typed.strip()


def lookup_entry(
    fleet: FleetView, table: Table[R], typed: str, *, any_case: bool = True
) -> R | None:
    """In a table whose keys are names."""
    if (entry := fleet.get(table, typed)) is not None:
        return entry
    name = name_meant(typed, map(table.key, fleet.all(table)), any_case=any_case)
    return None if name is None else fleet.get(table, name)


def lookup_host(fleet: FleetView, typed: str, *, any_case: bool = True) -> Host | None:
    """By name, ID or root provider."""
    return (
        fleet.find_one(HOSTS_BY_NAME, typed)
        or fleet.get(HOSTS, as_id(typed))
        or fleet.find_one(HOSTS_BY_ROOT, as_id(typed))
        or _loosely_named(fleet, _HOSTS_BY_LOOSE_NAME, typed, any_case)
    )


def find_host(fleet: FleetView, wanted: str, *, any_case: bool = True) -> Host:
    if host := lookup_host(fleet, wanted, any_case=any_case):
        return host
    if fleet.find(PROVIDERS_BY_NAME, wanted):
        raise NotFound(f"{wanted!r} is a provider, but not a host that an agent manages")
    alike = (each.name for each in fleet.all(HOSTS) if each.name[:2].lower() == wanted[:2].lower())
    raise NotFound(f"there is no host {wanted[:255]!r}{did_you_mean(wanted[:255], alike)}")


def _loosely_named(
    fleet: FleetView, index: Index[N], typed: str, any_case: bool = True
) -> N | None:
    """By an index, since one request can hold thousands of names."""
    alike = {each.name: each for each in fleet.find(index, loose(typed))}
    return alike.get(name_meant(typed, alike, any_case=any_case) or typed)


def host_names(fleet: FleetView) -> Iterable[str]:
    return (each.name for each in fleet.all(HOSTS))


def lookup_provider(fleet: FleetView, typed: str) -> Provider | None:
    """By name or UUID."""
    return (
        fleet.find_one(PROVIDERS_BY_NAME, typed)
        or fleet.get(PROVIDERS, typed)
        or fleet.get(PROVIDERS, as_id(typed))
        or _loosely_named(fleet, _PROVIDERS_BY_LOOSE_NAME, typed)
    )


def guest_uuid(fleet: FleetView, evidence: Mapping[str, HostEvidence], typed: str) -> Steps[str]:
    """A UUID stands for itself. A name must be that of one instance or reported domain."""
    if uuid := as_uuid(typed):
        return uuid
    wanted, alike, near, shared = loose(typed), set(), dict[str, str](), 2
    for some in _names_and_uuids(fleet, evidence):
        for name, id in some:
            if (its := loose(name)) == wanted:
                alike.add((name, id))
            if its[:shared] == wanted[:shared]:
                near[its] = name
        while len(near) > _MOST_SUGGESTED_FROM:  # Only those that begin most like it stay.
            shared += 1
            near = {key: each for key, each in near.items() if key[:shared] == wanted[:shared]}
        yield
    meant = name_meant(typed, (name for name, _ in alike))
    uuids = sorted({id for name, id in alike if name == meant})
    if len(uuids) > 1:
        listed = ", ".join(uuids[:_MOST_LISTED])
        message = f"{len(uuids)} guests are named {meant!r}; give a UUID: {listed}"
        raise Conflict(message, code="AMBIGUOUS_NAME")
    if not uuids:
        hint = did_you_mean(typed, near.values())
        raise NotFound(f"no guest is named {typed!r}{hint or '; give its UUID'}")
    return uuids[0]


def _names_and_uuids(
    fleet: FleetView, evidence: Mapping[str, HostEvidence]
) -> Iterator[list[tuple[str, str]]]:
    instances = list(fleet.all(INSTANCES))
    for start in range(0, len(instances), _GUESTS_PER_STEP):
        yield [(each.name, each.id) for each in instances[start : start + _GUESTS_PER_STEP]]
    for seen in filter(None, map(evidence.get, list(evidence))):
        yield [(each.name, each.uuid) for each in seen.domains.values()]


def projects_in_use(fleet: FleetView) -> set[str]:
    """Nothing registers a project: it exists for as long as something belongs to it."""
    tables: tuple[Table[Any], ...] = (USAGES, QUOTAS, GROUPS, VOLUMES, SSH_KEYS, TOKENS)
    return {each.project for table in tables for each in fleet.all(table) if each.project}


def project_meant(fleet: FleetView, typed: str) -> str:
    """Without the spaces at its ends, unless a project has them."""
    if typed == typed.strip() or typed in projects_in_use(fleet):
        return typed
    return new_name(typed, "project")
