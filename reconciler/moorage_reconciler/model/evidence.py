"""What each agent has seen lately. It is held in memory, so a restart begins with none."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from itertools import filterfalse, islice
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import replace

from moorage_common.wire.addresses import AddressBook
from moorage_common.wire.domain import Domain, DomainList
from moorage_common.wire.sync import WITHOUT_LIBVIRT
from moorage_common.wire.tree import Source

T = TypeVar("T")

MISSED_SCANS_UNTIL_SILENT = 3
SILENCE_MARGIN_SECONDS = 15.0
_MOST_REMEMBERED, _FORGOTTEN_AT_ONCE = 100_000, 1000
_NONE: frozenset[str] = frozenset()


def patience_with(interval: float) -> float:
    """How long a host that scans at this interval can go unheard before it is silent."""
    return MISSED_SCANS_UNTIL_SILENT * interval + SILENCE_MARGIN_SECONDS


class Scan(Struct, frozen=True, gc=False):
    """One new scan of a host. The sync service drops repeated and overtaken ones."""

    received_at: float
    began_after: float | None
    """A time on our clock that the scan is proven to be younger than, if its ticket is good."""
    interval: float
    incomplete: dict[Source, tuple[str, ...]]
    domains: DomainList | None
    """None when it is the same as in the scan before."""


class CompleteScan(Struct, frozen=True, gc=False):
    began_after: float
    received_at: float


class Departure(NamedTuple):
    """A domain left a host between these two times."""

    seen_after: float
    missed_at: float
    migrating: bool
    """Whether it was being migrated when it was last seen."""


class HostEvidence(Struct, frozen=True, gc=False):
    in_touch_since: float = 0.0
    """From when its complete lists have come without a gap."""
    heard_at: float = 0.0
    interval: float = 0.0
    incomplete: dict[Source, tuple[str, ...]] = {}
    latest: DomainList = DomainList()
    domains: dict[str, Domain] = {}
    """As last known: only a complete list takes a domain out of here or out of `unreadable`."""
    unreadable: frozenset[str] = frozenset()
    remembered: frozenset[str] = frozenset()
    """Those of `domains` that the latest scan did not describe."""
    scanned_after: float = 0.0
    """A time that the latest scan is proven to be younger than."""
    complete_scans: tuple[CompleteScan, ...] = ()
    """The last two scans of proven age that listed every domain."""
    addresses: AddressBook | None = None
    """None if its agent looks for none."""

    @property
    def domains_complete(self) -> bool:
        return "domains" not in self.incomplete

    @property
    def has_libvirt(self) -> bool:
        """False if its agent is set to do without. One that only cannot reach it may list later."""
        return not any(
            why.startswith(WITHOUT_LIBVIRT) for why in self.incomplete.get("domains", ())
        )

    @property
    def listed_after(self) -> float:
        """A time that the last complete list is proven to be younger than."""
        return self.complete_scans[-1].began_after if self.complete_scans else 0.0

    @property
    def patience(self) -> float:
        return patience_with(self.interval)

    def complete_scans_since(self, moment: float) -> int:
        return sum(scan.began_after > moment for scan in self.complete_scans)

    def is_silent(self, now: float) -> bool:
        return now - self.heard_at > self.patience

    def is_stale(self, now: float) -> bool:
        """Silent, or heard only through reports that were long under way."""
        return now - self.scanned_after > self.patience

    def is_dark(self, now: float) -> bool:
        """Whether a complete list of its domains is overdue."""
        return not self.domains_complete or now - self.listed_after > self.patience

    def after(self, scan: Scan) -> "HostEvidence":
        seen = replace(
            self,
            in_touch_since=scan.received_at
            if self.is_dark(scan.received_at)
            else self.in_touch_since,
            heard_at=scan.received_at,
            interval=scan.interval,
            incomplete=scan.incomplete,
            scanned_after=max(self.scanned_after, scan.began_after or 0.0),
        )
        if scan.domains is not None or seen.incomplete.keys() != self.incomplete.keys():
            seen = seen._with_list(scan.domains or self.latest)
        if seen.domains_complete and scan.began_after is not None:
            newest = CompleteScan(scan.began_after, scan.received_at)
            return replace(seen, complete_scans=(*self.complete_scans[-1:], newest))
        return seen

    def _with_list(self, latest: DomainList) -> "HostEvidence":
        listed = {domain.uuid: domain for domain in latest.domains}
        if self.incomplete:
            listed = {uuid: self._with_unread_parts(each) for uuid, each in listed.items()}
        unreadable = frozenset(latest.unreadable)
        known = _BLANK if self.domains_complete else self
        return replace(
            self,
            latest=latest,
            domains=known.domains | listed,
            unreadable=unreadable | known.unreadable.difference(listed) or _NONE,
            remembered=frozenset(known.domains.keys() - listed.keys()) or _NONE,
        )

    def _with_unread_parts(self, domain: Domain) -> Domain:
        """The agent needs the host to tell an interface's function, and the default page size."""
        before = self.domains.get(domain.uuid)
        if before and "pci" in self.incomplete:
            functions = {*before.pci_devices, *domain.pci_devices}
            shared = {*before.shared_functions, *domain.shared_functions}
            domain = replace(
                domain, pci_devices=tuple(sorted(functions)), shared_functions=tuple(sorted(shared))
            )
        if before and "memory" in self.incomplete and _layout(before) == _layout(domain):
            domain = replace(domain, memory=before.memory)
        return domain


_BLANK = HostEvidence()


def _layout(domain: Domain) -> list[object]:
    return [(each.size_mb, each.nodes, bool(each.page_size_kib)) for each in domain.memory]


class Evidence(MutableMapping[str, HostEvidence]):
    """By host ID. A host that has not reported since the reconciler started is absent."""

    def __init__(self) -> None:
        self._by_host: dict[str, HostEvidence] = {}
        self._listings: dict[str, tuple[str, ...]] = {}
        self._departures: dict[str, Mapping[str, Departure]] = {}
        self._due_back: dict[str, float] = {}
        self._unlisted: set[str] = set()
        self._snapshots: WeakValueDictionary[int, _AsItWas] = WeakValueDictionary()
        self.watchers: list[Callable[[str, HostEvidence, HostEvidence], None]] = []
        """Each is told of every report: the host, and its evidence before and after."""

    def __getitem__(self, host: str) -> HostEvidence:
        return self._by_host[host]

    def __contains__(self, host: object) -> bool:
        return host in self._by_host

    def get(  # type: ignore[override]
        self, host: str, default: HostEvidence | None = None
    ) -> HostEvidence | None:
        return self._by_host.get(host, default)  # The inherited one takes three calls.

    def __setitem__(self, host: str, seen: HostEvidence) -> None:
        self._reindex(host, old := self.of(host), seen)
        if self._snapshots:
            self._keep(self._by_host, [host])
        self._by_host[host] = seen
        self._due_back.pop(host, None)
        if not self.has_listed(host):
            self._unlisted.add(host)
        elif host in self._unlisted:
            self._unlisted -= {host}  # Unlike `remove`, this lets the set shrink.
        for watcher in self.watchers:
            watcher(host, old, seen)

    def __delitem__(self, host: str) -> None:
        self._keep(self._by_host, [host])
        seen = self._by_host.pop(host)
        self._unlisted.add(host)
        self._reindex(host, seen, HostEvidence(heard_at=seen.heard_at))

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_host)

    def __len__(self) -> int:
        return len(self._by_host)

    def of(self, host: str) -> HostEvidence:
        """Blank for a host that has not reported."""
        return self._by_host.get(host, _BLANK)

    def note_turned_away(self, host: str, now: float, wait: float) -> None:
        """It was told to report later. Agents add a little to that wait."""
        remember(self._due_back, host, now + 1.5 * wait + SILENCE_MARGIN_SECONDS)

    def due_back(self, host: str) -> float:
        """Until then its silence is of the reconciler's own making, and proves nothing."""
        return self._due_back.get(host, -math.inf)

    def yet_to_return(self, now: float) -> Iterator[str]:
        return (host for host, due in reversed(self._due_back.items()) if now < due)

    def has_listed(self, host: str) -> bool:
        """Whether it has given a complete list of its domains since the reconciler started."""
        seen = self._by_host.get(host)
        return seen is not None and (seen.domains_complete or bool(seen.complete_scans))

    def expect(self, hosts: Iterable[str]) -> None:
        """They are `unlisted` until they have given that list."""
        self._unlisted.update(filterfalse(self.has_listed, hosts) if self._by_host else hosts)

    def unlisted(self) -> Iterator[str]:
        """Some may have been retired."""
        return iter(self._unlisted)

    def hosts_listing(self, domain: str) -> tuple[str, ...]:
        """The hosts where it is defined as far as is known, silent and incomplete ones too."""
        return self._listings.get(domain, ())

    def departures(self, domain: str) -> Mapping[str, Departure]:
        """When it last left each host."""
        return self._departures.get(domain, {})

    def snapshot(self) -> "Evidence":
        """To read. Later reports change only whom it waits for. Taking it copies nothing."""
        then = Evidence()
        then._by_host = self._as_it_is(self._by_host)
        then._listings = self._as_it_is(self._listings)
        then._departures = self._as_it_is(self._departures)
        then._due_back, then._unlisted = self._due_back, self._unlisted
        return then

    def _as_it_is(self, source: dict[str, T]) -> dict[str, T]:
        view = _AsItWas(source)
        self._snapshots[id(view)] = view
        return cast(dict[str, T], view)

    def _keep(self, source: dict[str, Any], keys: Iterable[str]) -> None:
        """These are about to change."""
        if views := [each for each in self._snapshots.values() if each.source is source]:
            for key in keys:
                for view in views:
                    view.kept.setdefault(key, source.get(key))

    def _reindex(self, host: str, old: HostEvidence, new: HostEvidence) -> None:
        if old.domains is new.domains and old.unreadable is new.unreadable:
            return
        before, after = (seen.domains.keys() | seen.unreadable for seen in (old, new))
        if self._snapshots:
            self._keep(self._listings, before ^ after)
            self._keep(self._departures, before - after)
        here = (host,)
        for uuid in after - before:
            self._listings[uuid] = self.hosts_listing(uuid) + here
        for uuid in before - after:
            if elsewhere := tuple(each for each in self._listings.pop(uuid) if each != host):
                self._listings[uuid] = elsewhere
            migrating = uuid in old.domains and old.domains[uuid].migration is not None
            departure = Departure(old.listed_after, new.heard_at, migrating)
            if len(self._departures) >= _MOST_REMEMBERED:
                self._keep(self._departures, islice(self._departures, _FORGOTTEN_AT_ONCE))
            remember(self._departures, uuid, {**self.departures(uuid), host: departure})


class _AsItWas(Mapping[str, Any]):
    """It reads through to a dict, whose owner hands it each value before replacing that."""

    def __init__(self, source: dict[str, Any]) -> None:
        self.source = source
        self.kept: dict[str, Any] = {}
        """None for a key that it did not have."""

    def get(self, key: str, default: Any = None) -> Any:
        found = self.kept[key] if key in self.kept else self.source.get(key)
        return default if found is None else found

    def __getitem__(self, key: str) -> Any:
        if (found := self.get(key)) is None:
            raise KeyError(key)
        return found

    def __iter__(self) -> Iterator[str]:
        return (key for key, value in (self.source | self.kept).items() if value is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def remember(memory: dict[str, T], key: str, value: T) -> None:
    """Add to a dict that forgets its oldest entries when it grows very large."""
    memory.pop(key, None)
    memory[key] = value
    if len(memory) > _MOST_REMEMBERED:
        for oldest in list(islice(memory, _FORGOTTEN_AT_ONCE)):
            del memory[oldest]
