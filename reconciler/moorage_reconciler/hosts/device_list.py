"""The fleet's cards: what state each is in, and who holds it."""

import contextlib
import heapq
import re
from collections.abc import Iterator

from moorage_common.exclusive import Occupancy, devices_of, shared_functions_of
from moorage_common.pci import parse_address
from moorage_common.wire.devices import (
    CardState,
    DeviceKind,
    DevicePage,
    DeviceQuery,
    DeviceView,
    Holder,
)
from moorage_common.wire.tree import ProviderKind, WantedInventory, WantedProvider
from moorage_reconciler.hosts.guests import guest_name
from moorage_reconciler.hosts.views import usage_of, withheld_views
from moorage_reconciler.model.consumer import CONSUMERS_BY_PROVIDER, HELD_ROOM
from moorage_reconciler.model.evidence import Evidence, HostEvidence
from moorage_reconciler.model.fleet import Fleet, Steps
from moorage_reconciler.model.host import HOSTS_BY_ROOT, Host
from moorage_reconciler.model.instance import ATTEMPTS_BY_CLAIM, INSTANCES
from moorage_reconciler.model.lookup import find_host, lookup_provider
from moorage_reconciler.model.provider import Provider, Tree
from moorage_reconciler.usage.devices import attachable_classes
from moorage_reconciler.usage.withholding import parts_of

_KINDS: dict[ProviderKind, DeviceKind] = {"gpu": "gpu", "pf": "nic", "pci": "other"}
_KIND_OF_CLASS: dict[str, ProviderKind] = {
    "PGPU": "gpu",
    "VGPU": "gpu",
    "SRIOV_NET_VF": "pf",
    "PCI_DEVICE": "pci",
}
_MODEL = "CUSTOM_GPU_"
_ADDRESS_IN_NAME = re.compile(r"[0-9a-f]{4}([:_][0-9a-f]{2}){2}[._][0-7]$", re.IGNORECASE)


def cards_in(tree: Tree, host: Host | None) -> Iterator[tuple[Provider, WantedProvider]]:
    """Those that have vanished too, for as long as they are allocated."""
    providers = tree.providers
    if host is None:
        yield from ((each, card) for each in providers.values() if (card := _stand_in(each)))
        return
    for card in host.tree.providers:
        if card.address and (provider := providers.get(host.providers[card.key])):
            yield provider, card
    for uuid, card in host.vanished.items():
        if card.address and uuid in providers and uuid not in host.providers.values():
            yield providers[uuid], card


def _stand_in(provider: Provider) -> WantedProvider | None:
    """No agent describes it, so its classes and its name have to."""
    if not (classes := [each for each in provider.inventories if each in _KIND_OF_CLASS]):
        return None
    address = None
    if found := _ADDRESS_IN_NAME.search(provider.name):
        with contextlib.suppress(ValueError):
            address = parse_address(found[0])
    return WantedProvider(
        provider.name,
        _KIND_OF_CLASS[classes[0]],
        "pci",
        inventories={each: WantedInventory("pci", 1) for each in classes},
        traits=dict.fromkeys(sorted(provider.traits), "pci"),
        address=address,
    )


def model_of(card: WantedProvider) -> str | None:
    named = (each.removeprefix(_MODEL) for each in card.traits if each.startswith(_MODEL))
    return next(named, None) or (card.drive and card.drive.model) or card.hardware


def list_devices(
    fleet: Fleet, evidence: Evidence, now: float, query: DeviceQuery
) -> Steps[DevicePage]:
    given, _, first = (query.after or "0/").partition("/")
    pending: list[tuple[str, str]] = []
    for number, root in enumerate(_roots(fleet, query.host)):
        if (tree := fleet.tree(root)) and tree.root.name >= first:
            heapq.heappush(pending, (tree.root.name, root))
        if number % 500 == 0:
            yield
    views: list[DeviceView] = []
    while pending:
        name, root = heapq.heappop(pending)
        tree = fleet.tree(root)
        found = _HostDevices(fleet, evidence, tree, now).views(query) if tree else []
        for place in range(int(given) if name == first else 0, len(found)):
            if query.state in (None, found[place].state):
                if len(views) == query.limit:
                    return DevicePage(tuple(views), f"{place}/{name}")
                views.append(found[place])
        yield
    return DevicePage(tuple(views), None)


def _roots(fleet: Fleet, host: str | None) -> list[str]:
    if host is None:
        return list(fleet.trees)
    return [(lookup_provider(fleet, host) or find_host(fleet, host)).root]


class _HostDevices:
    def __init__(self, fleet: Fleet, evidence: Evidence, tree: Tree, now: float) -> None:
        self._fleet, self._evidence, self._tree, self._now = fleet, evidence, tree, now
        self._host = host = fleet.find_one(HOSTS_BY_ROOT, tree.root.uuid)
        self._seen = evidence.get(host.id) if host else HostEvidence()

    def views(self, query: DeviceQuery) -> list[DeviceView]:
        cards = cards_in(self._tree, self._host)
        wanted = [each for each in cards if query.kind in ("all", _KINDS[each[1].kind])]
        wanted.sort(key=lambda each: (each[1].address or "", each[0].name))
        return [self._view(*each) for each in wanted]

    def _view(self, provider: Provider, card: WantedProvider) -> DeviceView:
        classes = attachable_classes(card).intersection(provider.inventories)
        usage = usage_of([self._host.unreserved(provider) if self._host else provider])
        free = sum(max(0, provider.free(name)) for name in classes)
        holders = self._holders(provider, card, classes)
        state, reason = self._state(provider, card, free, bool(holders))
        return DeviceView(
            host=self._tree.root.name,
            provider=provider.name,
            kind=_KINDS[card.kind],
            state=state,
            usage={name: usage[name] for name in sorted(classes)},
            free=free if state in ("free", "partly_used") else 0,
            holders=holders,
            address=card.address,
            model=model_of(card),
            numa_node=card.numa_node,
            reason=reason,
        )

    def _holders(
        self, provider: Provider, card: WantedProvider, classes: set[str]
    ) -> tuple[Holder, ...]:
        fleet, parts = self._fleet, parts_of(card)
        claimed: dict[str, int] = {}
        names: dict[str, str] = {}
        for claim in fleet.find(CONSUMERS_BY_PROVIDER, provider.uuid):
            held = claim.by_provider()[provider.uuid]
            if amount := sum(held.get(name, 0) for name in classes):
                moving = fleet.find_one(ATTEMPTS_BY_CLAIM, claim.uuid)
                uuid = moving.instance if moving else claim.uuid
                claimed[uuid] = claimed.get(uuid, 0) + amount
                if claim.type == HELD_ROOM:
                    names[uuid] = "room that a plan holds"
        attached = {
            uuid: tuple(sorted(own))
            for uuid, domain in (self._seen.domains.items() if self._seen else ())
            if (own := parts.intersection([*devices_of(domain), *shared_functions_of(domain)]))
        }
        return tuple(
            Holder(
                uuid,
                names.get(uuid) or guest_name(fleet, self._evidence, uuid),
                instance.project if (instance := fleet.get(INSTANCES, uuid)) else None,
                attached.get(uuid, ()),
                claimed.get(uuid, 0),
            )
            for uuid in sorted(claimed.keys() | attached.keys())
        )

    def _state(
        self, provider: Provider, card: WantedProvider, free: int, is_held: bool
    ) -> tuple[CardState, str | None]:
        host, seen = self._host, self._seen
        views = withheld_views(self._fleet, self._evidence, host) if host else ()
        withheld = [each for each in views if each.device in parts_of(card)]
        why_withheld = "; ".join(
            each.reason if each.whole else f"{each.device} is withheld: {each.reason}"
            for each in withheld
        )
        if host and provider.uuid in host.vanished:
            return "unavailable", "it has vanished, but is still allocated"
        if host and host.disabled:
            return "unavailable", "its host is disabled"
        if is_held and not free:
            return "used", why_withheld or None
        if withheld and not free:
            return "withheld", why_withheld
        if card.cannot_build or not free:
            return "unavailable", card.cannot_build or self._why_none_is_free(card)
        if host and (seen is None or seen.is_silent(self._now)):
            return "unknown", "its host is not reporting"
        if seen and not seen.domains_complete:
            return "unknown", "its host cannot list its domains"
        return "partly_used" if is_held else "free", why_withheld or None

    def _why_none_is_free(self, card: WantedProvider) -> str:
        if not card.inventories:
            return "it offers nothing"
        taken = Occupancy()
        for domain in self._seen.domains.values() if self._seen else ():
            taken.add_domain(domain)
        reasons = (f"{e} {why}" for e in card.functions if (why := taken.why_taken(card, e)))
        return next(reasons, "all of it is reserved or in use")
