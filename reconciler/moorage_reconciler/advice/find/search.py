"""One pass over what the caller may see. An index would cost memory at all times instead."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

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
from moorage_reconciler.model.evidence import Evidence
from moorage_reconciler.model.fleet import Fleet, Steps
from moorage_reconciler.model.group import GROUPS, GROUPS_BY_PROJECT, Group
from moorage_reconciler.model.host import HOSTS, HOSTS_BY_ROOT, Host
from moorage_reconciler.model.instance import INSTANCES, INSTANCES_BY_PROJECT, Instance
from moorage_reconciler.model.lookup import new_name
from moorage_reconciler.model.policy import Action
from moorage_reconciler.model.provider import SHARES_VIA_AGGREGATE, Tree
from moorage_reconciler.model.token import Caller

T = TypeVar("T")

_RECORDS_PER_STEP = 250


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

    def run(self) -> Steps[Matches]:
        fleet, is_admin, project = self._fleet, self._caller.is_admin, self._caller.project or ""
        if self._wants("guest"):
            yield from self._instances(
                fleet.all(INSTANCES) if is_admin else fleet.find(INSTANCES_BY_PROJECT, project)
            )
        if self._wants("group"):
            yield from self._groups(
                fleet.all(GROUPS) if is_admin else fleet.find(GROUPS_BY_PROJECT, project)
            )
        if is_admin:
            for root in list(fleet.trees):
                if tree := fleet.tree(root):
                    self._tree(tree)
                yield
            if self._wants("guest") and self._text.uuid:
                yield from self._claims()
        hits = self._best.in_order()
        limit = self._query.limit
        return Matches(tuple(map(self._match, hits[:limit])), len(hits) > limit)

    def _wants(self, kind: MatchKind) -> bool:
        return self._query.kind in (None, kind)

    def _may_see(self, hit: Hit) -> bool:
        action = Action.LIST_GROUPS if hit.kind == "group" else Action.LIST_INSTANCES
        return may(self._caller, action, hit.name, hit.id)

    def _has_uuid(self, uuid: str) -> bool:
        part = self._text.uuid
        return part in (uuid if "-" in part else uuid.replace("-", ""))

    def _name_and_id(self, what: What, host: str | None = None) -> None:
        _, id, name = what
        if self._word in name.casefold():
            self._best.offer(what, "name", name, self._text.words, host)
        if self._text.uuid and self._has_uuid(id):
            self._best.offer(what, "uuid", id, (self._text.uuid,), host)

    def _instances(self, instances: Iterable[Instance]) -> Steps[None]:
        text, word = self._text, self._word
        for some in _in_steps(instances):
            for each in some:
                if word in each.name.casefold() or (text.uuid and self._has_uuid(each.id)):
                    self._name_and_id(("guest", each.id, each.name))
            for each in some if text.ip or text.mac else ():
                seen = self._evidence.get(each.host or "")
                if nics := seen and seen.addresses and seen.addresses.get(each.id):
                    self._nics(each.id, each.name, nics)
                elif text.mac and each.launcher == "moorage":
                    self._nics(each.id, each.name, GuestAddresses(each.macs))
            yield

    def _nics(self, id: str, name: str, nics: GuestAddresses, host: str | None = None) -> None:
        ip, mac = self._text.ip, self._text.mac
        for address in nics.addresses if ip else ():
            if ip in address.ip:
                self._best.offer(("guest", id, name), "ip", address.ip, (ip,), host)
        for each in nics.macs if mac else ():
            if mac in each:
                self._best.offer(("guest", id, name), "mac", each, (mac,), host)

    def _groups(self, groups: Iterable[Group]) -> Steps[None]:
        for some in _in_steps(groups):
            for each in some:
                what: What = ("group", each.id, each.name)
                self._name_and_id(what)
                if each.display_name:
                    self._best.offer(what, "name", each.display_name, self._text.words)
            yield

    def _tree(self, tree: Tree) -> None:
        root = tree.root
        host = self._fleet.find_one(HOSTS_BY_ROOT, root.uuid)
        if self._wants("host") and SHARES_VIA_AGGREGATE not in root.traits:
            what: What = ("host", host.id if host else root.uuid, root.name)
            self._name_and_id(what)
            if self._text.uuid:
                self._best.offer(what, "uuid", root.uuid, (self._text.uuid,))
        if self._wants("device"):
            self._devices(tree, host)
        if self._wants("guest") and host:
            self._domains(host)

    def _devices(self, tree: Tree, host: Host | None) -> None:
        text, offer, at = self._text, self._best.offer, tree.root.name
        # A device's name begins with its host's, and whoever types that means the host.
        means_host = all(word in at.casefold() for word in text.words)
        for provider, card in cards_in(tree, host):
            what: What = ("device", provider.uuid, provider.name)
            if not means_host and self._word in provider.name.casefold():
                offer(what, "name", provider.name, text.words, at)
            if card.kind == "gpu" and self._word in (model := model_of(card) or "").casefold():
                offer(what, "model", model, text.words, at)
            if text.uuid and self._has_uuid(provider.uuid):
                offer(what, "uuid", provider.uuid, (text.uuid,), at)
            for mdev in card.mdevs if text.uuid else ():
                offer(what, "mdev", mdev, (text.uuid,), at)
            for address in (card.address or "", *card.functions) if text.pci else ():
                if text.pci in address:
                    offer(what, "pci", address, (text.pci,), at)

    def _domains(self, host: Host) -> None:
        """Those of instances too, since libvirt may know one by another name."""
        if (seen := self._evidence.get(host.id)) is None:
            return
        text, word, instances = self._text, self._word, self._fleet.records(INSTANCES)
        for uuid, domain in seen.domains.items():
            instance = instances.get(uuid)
            if instance is None:
                self._name_and_id(("guest", uuid, domain.name), host.name)
                if nics := (text.ip or text.mac) and seen.addresses and seen.addresses.get(uuid):
                    self._nics(uuid, domain.name, nics, host.name)
            elif domain.name != instance.name and word in domain.name.casefold():
                self._best.offer(("guest", uuid, instance.name), "name", domain.name, text.words)
            if (text.pci or text.uuid) and (domain.pci_devices or domain.mdevs or domain.next_boot):
                self._attached(domain, (instance or domain).name, host)
        for uuid in seen.unreadable.difference(seen.domains) if text.uuid else ():
            if uuid not in instances:
                self._best.offer(("guest", uuid, uuid), "uuid", uuid, (text.uuid,), host.name)

    def _attached(self, domain: Domain, name: str, host: Host) -> None:
        what: What = ("guest", domain.uuid, name)
        for device in devices_of(domain):
            if ":" in device and self._text.pci:
                self._best.offer(what, "pci", device, (self._text.pci,), host.name)
            elif ":" not in device and self._text.uuid:
                self._best.offer(what, "mdev", device, (self._text.uuid,), host.name)

    def _claims(self) -> Steps[None]:
        """Those that nothing else tells of, as a cloud's servers and orphans are."""
        fleet = self._fleet
        for some in _in_steps(fleet.records(CONSUMERS)):
            for uuid in filter(self._has_uuid, some):
                claim = fleet.get(CONSUMERS, uuid)
                is_guest = claim and claim.type not in (MIGRATION, HELD_ROOM)
                if is_guest and guest_name(fleet, self._evidence, uuid) is None:
                    self._best.offer(("guest", uuid, uuid), "uuid", uuid, (self._text.uuid,))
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
        fleet = self._fleet
        if instance:
            return host.name if (host := fleet.get(HOSTS, instance.host or "")) else None
        return next(iter(hosts_with(fleet, self._evidence, uuid)), None)
