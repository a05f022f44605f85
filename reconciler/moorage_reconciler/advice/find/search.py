"""One pass over what the caller may see. An index would cost memory at all times instead.

Most records do not match, so a few hundred are first searched as one text, which is far quicker.
"""

from collections.abc import Collection, Iterable, Iterator
from operator import attrgetter
from typing import TypeVar, get_args

from moorage_common.exclusive import devices_of
from moorage_common.wire.addresses import GuestAddresses
from moorage_common.wire.domain import Domain
from moorage_common.wire.find import FindQuery, Match, Matches, MatchKind
from moorage_reconciler.access.permissions import may
from moorage_reconciler.advice.find.best import Best, Hit, What
from moorage_reconciler.advice.find.text import needles_of
from moorage_reconciler.hosts.device_list import cards_in, model_of
from moorage_reconciler.hosts.guests import guest_name, hosts_with
from moorage_reconciler.model.consumer import CONSUMERS, HELD_ROOM, MIGRATION
from moorage_reconciler.model.evidence import Evidence, HostEvidence
from moorage_reconciler.model.fleet import Fleet, Steps
from moorage_reconciler.model.group import GROUPS, GROUPS_BY_PROJECT, Group
from moorage_reconciler.model.host import HOSTS, HOSTS_BY_ROOT, Host
from moorage_reconciler.model.instance import INSTANCES, INSTANCES_BY_PROJECT, Instance
from moorage_reconciler.model.link import LINKS, LINKS_BY_INSTANCE
from moorage_reconciler.model.lookup import new_name
from moorage_reconciler.model.policy import Action
from moorage_reconciler.model.provider import SHARES_VIA_AGGREGATE, Tree
from moorage_reconciler.model.token import Caller

T = TypeVar("T")

_RECORDS_PER_STEP = 250
_NAME, _ID = attrgetter("name"), attrgetter("id")


def find(fleet: Fleet, evidence: Evidence, caller: Caller, query: FindQuery) -> Steps[Matches]:
    return _Search(fleet, evidence, caller, query).run()


def _in_steps(records: Iterable[T]) -> Iterator[list[T]]:
    copy = list(records)
    return (copy[at : at + _RECORDS_PER_STEP] for at in range(0, len(copy), _RECORDS_PER_STEP))


class _Search:
    def __init__(self, fleet: Fleet, evidence: Evidence, caller: Caller, query: FindQuery) -> None:
        self._fleet, self._evidence, self._caller, self._query = fleet, evidence, caller, query
        self._text = needles_of(new_name(query.text, "text"))
        self._word = max(self._text.words, key=len)
        self._best = Best(query.limit + 1, self._may_see)
        self._kinds = {query.kind} if query.kind else set(get_args(MatchKind))

    def run(self) -> Steps[Matches]:
        fleet, is_admin, project = self._fleet, self._caller.is_admin, self._caller.project or ""
        if "guest" in self._kinds:
            yield from self._instances(
                fleet.all(INSTANCES) if is_admin else fleet.find(INSTANCES_BY_PROJECT, project)
            )
        if "group" in self._kinds:
            yield from self._groups(
                fleet.all(GROUPS) if is_admin else fleet.find(GROUPS_BY_PROJECT, project)
            )
        if is_admin and self._kinds & {"rack", "zone"}:
            yield from self._racks_and_zones()
        if is_admin and self._kinds & {"host", "guest", "device"}:
            for root in list(fleet.trees):
                if tree := fleet.tree(root):
                    self._tree(tree)
                yield
            if "guest" in self._kinds and self._text.uuid:
                yield from self._claims()
        hits, limit = self._best.in_order(), self._query.limit
        return Matches(tuple(map(self._match, hits[:limit])), len(hits) > limit)

    def _may_see(self, hit: Hit) -> bool:
        action = Action.LIST_GROUPS if hit.kind == "group" else Action.LIST_INSTANCES
        return may(self._caller, action, hit.name, hit.id)

    def _in_any_name(self, records: Iterable[object]) -> bool:
        return self._word in " ".join(map(_NAME, records)).casefold()

    def _in_any_uuid(self, uuids: Iterable[str]) -> bool:
        if not (part := self._text.uuid):
            return False
        joined = " ".join(uuids)
        return part in (joined if "-" in part else joined.replace("-", ""))

    def _offer_name(self, what: What, name: str, host: str | None = None) -> None:
        self._best.offer(what, "name", name, self._text.words, host)

    def _offer_uuid(self, what: What, uuid: str, host: str | None = None) -> None:
        if self._text.uuid:
            self._best.offer(what, "uuid", uuid, (self._text.uuid,), host)

    def _instances(self, instances: Iterable[Instance]) -> Steps[None]:
        text = self._text
        for some in _in_steps(instances):
            for each in some if self._in_any_name(some) else ():
                if self._word in each.name.casefold():
                    self._offer_name(("guest", each.id, each.name), each.name)
            for each in some if self._in_any_uuid(map(_ID, some)) else ():
                self._offer_uuid(("guest", each.id, each.name), each.id)
            if text.mac or (text.ip and not self._caller.is_admin):
                self._own_addresses(some)
            if text.ip and self._fleet.records(LINKS):
                self._ports(some)
            yield

    def _ports(self, instances: Iterable[Instance]) -> None:
        """Neutron gives a port its addresses, so no host need ever see them."""
        for each in instances:
            for link in self._fleet.find(LINKS_BY_INSTANCE, each.id):
                for ip in link.addresses_on(each.host):
                    self._best.offer(("guest", each.id, each.name), "ip", ip, (self._text.ip,))

    def _own_addresses(self, instances: Iterable[Instance]) -> None:
        """What hosts report is left to `_domains`, for whoever gets that far."""
        is_admin = self._caller.is_admin
        for each in instances:
            if is_admin and each.request is None:
                continue
            seen = self._evidence.get(each.host or "")
            nics = seen.addresses.get(each.id) if seen and seen.addresses else None
            if nics is None and self._text.mac and each.launcher == "moorage":
                self._nics(("guest", each.id, each.name), GuestAddresses(each.macs))
            elif nics and not is_admin:
                self._nics(("guest", each.id, each.name), nics)

    def _nics(self, what: What, nics: GuestAddresses, host: str | None = None) -> None:
        ip, mac = self._text.ip, self._text.mac
        for address in nics.addresses if ip else ():
            if ip in address.ip:
                self._best.offer(what, "ip", address.ip, (ip,), host)
        for each in nics.macs if mac else ():
            if mac in each:
                self._best.offer(what, "mac", each, (mac,), host)

    def _groups(self, groups: Iterable[Group]) -> Steps[None]:
        for some in _in_steps(groups):
            for each in some:
                what: What = ("group", each.id, each.name)
                for name in filter(None, (each.name, each.display_name)):
                    self._offer_name(what, name)
                self._offer_uuid(what, each.id)
            yield

    def _racks_and_zones(self) -> Steps[None]:
        for some in _in_steps(self._fleet.all(HOSTS)):
            places = {host.topology for host in some}
            for kind in self._kinds & {"rack", "zone"}:
                for name in filter(None, {getattr(each, kind) for each in places}):
                    self._offer_name((kind, name, name), name)
            yield

    def _tree(self, tree: Tree) -> None:
        root = tree.root
        host = self._fleet.find_one(HOSTS_BY_ROOT, root.uuid)
        if "host" in self._kinds and SHARES_VIA_AGGREGATE not in root.traits:
            what: What = ("host", host.id if host else root.uuid, root.name)
            if self._word in root.name.casefold():
                self._offer_name(what, root.name)
            for uuid in uuids if self._in_any_uuid(uuids := (what[1], root.uuid)) else ():
                self._offer_uuid(what, uuid)
        if "device" in self._kinds:
            self._devices(tree, host)
        if "guest" in self._kinds and host and (seen := self._evidence.get(host.id)):
            self._domains(seen, host.name)

    def _devices(self, tree: Tree, host: Host | None) -> None:
        text, offer, at = self._text, self._best.offer, tree.root.name
        for provider, card in cards_in(tree, host):
            what: What = ("device", provider.uuid, provider.name)
            if self._word in provider.name.casefold() and not self._means_host(at):
                self._offer_name(what, provider.name, at)
            if card.kind == "gpu" and self._word in (model := model_of(card) or "").casefold():
                offer(what, "model", model, text.words, at)
            if text.uuid and self._in_any_uuid((provider.uuid, *card.mdevs)):
                self._offer_uuid(what, provider.uuid, at)
                for mdev in card.mdevs:
                    offer(what, "mdev", mdev, (text.uuid,), at)
            for address in (card.address or "", *card.functions) if text.pci else ():
                if text.pci in address:
                    offer(what, "pci", address, (text.pci,), at)

    def _means_host(self, name: str) -> bool:
        """A device's name begins with its host's, and whoever types just that means the host."""
        return all(word in name.casefold() for word in self._text.words)

    def _domains(self, seen: HostEvidence, host: str) -> None:
        """Those of instances too, since libvirt may know one by another name."""
        text, domains = self._text, seen.domains

        def guest(uuid: str) -> What:
            known = self._fleet.get(INSTANCES, uuid) or domains.get(uuid)
            return "guest", uuid, known.name if known else uuid

        for uuid, domain in domains.items() if self._in_any_name(domains.values()) else ():
            if self._word in domain.name.casefold():
                instance = self._fleet.get(INSTANCES, uuid)
                if instance is None or instance.name != domain.name:
                    self._offer_name(guest(uuid), domain.name, host)
        if text.uuid and self._in_any_uuid(uuids := (*domains, *seen.unreadable)):
            for uuid in uuids:
                self._offer_uuid(guest(uuid), uuid, host)
        if (text.ip or text.mac) and (book := seen.addresses) and self._in_any_nic(book.values()):
            for uuid, nics in book.items():
                self._nics(guest(uuid), nics, host)
        for domain in domains.values() if text.pci or text.uuid else ():
            if domain.pci_devices or domain.mdevs or domain.next_boot:
                self._attached(guest(domain.uuid), domain, host)

    def _in_any_nic(self, guests: Collection[GuestAddresses]) -> bool:
        ip, mac = self._text.ip, self._text.mac
        if ip and ip in " ".join([each.ip for nics in guests for each in nics.addresses]):
            return True
        return bool(mac) and mac in " ".join([each for nics in guests for each in nics.macs])

    def _attached(self, what: What, domain: Domain, host: str) -> None:
        for device in devices_of(domain):
            if ":" in device and self._text.pci:
                self._best.offer(what, "pci", device, (self._text.pci,), host)
            elif ":" not in device and self._text.uuid:
                self._best.offer(what, "mdev", device, (self._text.uuid,), host)

    def _claims(self) -> Steps[None]:
        """Those that nothing else tells of, as a cloud's servers and orphans are."""
        fleet = self._fleet
        for some in _in_steps(fleet.records(CONSUMERS)):
            for uuid in some if self._in_any_uuid(some) else ():
                claim = fleet.get(CONSUMERS, uuid) if self._in_any_uuid([uuid]) else None
                is_guest = claim and claim.type not in (MIGRATION, HELD_ROOM)
                if is_guest and guest_name(fleet, self._evidence, uuid) is None:
                    self._offer_uuid(("guest", uuid, uuid), uuid)
            yield

    def _match(self, hit: Hit) -> Match:
        fleet = self._fleet
        instance = fleet.get(INSTANCES, hit.id) if hit.kind == "guest" else None
        owned = instance or (fleet.get(GROUPS, hit.id) if hit.kind == "group" else None)
        host = None
        if self._caller.is_admin:
            host = hit.host or (self._host_of(hit.id, instance) if hit.kind == "guest" else None)
        project = owned.project if owned else None
        return Match(hit.kind, hit.id, hit.name, hit.by, hit.value, not hit.partial, project, host)

    def _host_of(self, uuid: str, instance: Instance | None) -> str | None:
        if instance:
            return host.name if (host := self._fleet.get(HOSTS, instance.host or "")) else None
        return next(iter(hosts_with(self._fleet, self._evidence, uuid)), None)
