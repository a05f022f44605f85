"""Reading hosts and trees for an operator: the ledger's side and the agent's, together."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import asdict

from moorage_common.printing import named
from moorage_common.wire.hosts import (
    ClashView,
    Freshness,
    GuestView,
    HostList,
    HostView,
    ProviderView,
    TreePage,
    TreeQuery,
    TreeView,
    Usage,
    WithheldBy,
    WithheldView,
)
from moorage_common.wire.plans import InventoryView
from moorage_common.wire.tree import Drive, WantedProvider, provider_name
from moorage_reconciler.hosts import identity
from moorage_reconciler.hosts.guests import guest_name
from moorage_reconciler.hosts.plan_view import holdings_of
from moorage_reconciler.hosts.reshape.check import trait_notes
from moorage_reconciler.hosts.sync import SyncService
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.evidence import Evidence, HostEvidence
from moorage_reconciler.model.fleet import FleetView, Steps
from moorage_reconciler.model.host import (
    CLASHES,
    CLASHES_BY_HOLDER,
    HOSTS,
    HOSTS_BY_ROOT,
    Clash,
    Host,
)
from moorage_reconciler.model.instance import INSTANCES
from moorage_reconciler.model.lookup import find_host, lookup_host, lookup_provider
from moorage_reconciler.model.on_host import consumers_on
from moorage_reconciler.model.provider import Provider, Tree
from moorage_reconciler.model.steps import in_order
from moorage_reconciler.model.unbooked import UNBOOKED
from moorage_reconciler.scheduling.words import some_of
from moorage_reconciler.usage.devices import attachable_classes
from moorage_reconciler.usage.withholding import cards_of, parts_of, users_of


class TreeReader:
    def __init__(self, ledger: Ledger, evidence: Evidence, sync: SyncService) -> None:
        self._ledger = ledger
        self._evidence = evidence
        self._sync = sync

    async def hosts(self) -> HostList:
        return await self._ledger.run(self._hosts())

    async def trees(self, query: TreeQuery) -> TreePage:
        return await self._ledger.run(self._trees(query))

    def host(self, wanted: str) -> HostView:
        return self._host(find_host(self._ledger.fleet, wanted))

    def _hosts(self) -> Steps[HostList]:
        fleet = self._ledger.fleet
        views = []
        for listed in (yield from in_order(list(fleet.all(HOSTS)), lambda each: each.name)):
            if host := fleet.get(HOSTS, listed.id):
                views.append(self._host(host))
            yield
        return HostList(tuple(views), _clashes(fleet, fleet.all(CLASHES)))

    def _trees(self, query: TreeQuery) -> Steps[TreePage]:
        fleet = self._ledger.fleet
        if query.host is None:
            named = ((tree.root.name, root) for root, tree in fleet.trees.items())
            page = heapq.nsmallest(
                query.limit + 1, (e for e in named if e[0] > (query.after or ""))
            )
            following = page[query.limit - 1][0] if len(page) > query.limit else None
            roots = [root for _, root in page[: query.limit]]
        else:
            roots, following = _roots_for(fleet, query.host), None
        views = []
        for root in roots:
            if tree := fleet.tree(root):
                views.append(self._tree(fleet, tree))
            yield
        return TreePage(tuple(views), following)

    def _tree(self, fleet: FleetView, tree: Tree) -> TreeView:
        host = fleet.find_one(HOSTS_BY_ROOT, tree.root.uuid)
        seen = self._evidence.get(host.id) if host else None
        by_name = Tree(tree.root, dict(sorted(tree.providers.items(), key=_in_display_order)))
        return TreeView(
            tree.root.name,
            self._host(host) if host else None,
            tuple(_provider(tree, each, host) for each in by_name.subtree(tree.root.uuid)),
            tuple(_guests(fleet, tree, seen or HostEvidence())),
            _clashes(fleet, fleet.find(CLASHES_BY_HOLDER, tree.root.uuid)),
        )

    def _host(self, host: Host) -> HostView:
        now, tree = self._ledger.clock(), self._ledger.fleet.tree(host.root)
        providers = tree.providers if tree else {}
        seen, session = self._evidence.get(host.id), self._sync.sessions.get(host.id)
        run = session.current if session else None
        notes = [*host.tree.notes, *(session.warnings if session else ())]
        notes += trait_notes(host.reported)
        notes += _unlisted_notes(self._ledger.fleet, self._evidence, host)
        opened = [host.opened(each) for each in providers.values()]
        guests = seen.domains.keys() | seen.unreadable if seen and seen.domains_complete else None
        return HostView(
            id=host.id,
            name=host.name,
            root=host.root,
            layout=host.tree.layout,
            freshness=freshness_of(seen, now),
            seconds_since_report=round(now - seen.heard_at, 3) if seen else None,
            disabled=host.disabled,
            disabled_reason=host.disabled_reason,
            topology=host.topology,
            overrides=host.overrides,
            pool=host.tree.shared_pool.name if host.tree.shared_pool else None,
            usage=usage_of(opened),
            traits=tuple(sorted(tree.root.traits)) if tree else (),
            guests=None if guests is None else len(guests),
            blocked=host.blocked,
            vanished=tuple(providers[uuid].name for uuid in host.vanished if uuid in providers),
            over_capacity=tuple(_over_capacity(opened)),
            incomplete=seen.incomplete if seen else {},
            notes=tuple(notes),
            machine=host.machine,
            agent_version=run.agent.agent_version if run else None,
            cannot_build=host.tree.cannot_build,
            unbuildable={
                provider_name(host.name, each.key): each.cannot_build
                for each in host.tree.providers
                if each.cannot_build
            },
            withheld=tuple(withheld_views(self._ledger.fleet, self._evidence, host)),
            unbooked=dict(sum((Counter(each.unbooked) for each in opened), Counter())),
            builds=host.tree.launches and not host.tree.cannot_build,
            devices=_device_usage(host, providers),
        )


def _unlisted_notes(fleet: FleetView, evidence: Evidence, host: Host) -> Iterator[str]:
    known = fleet.get(UNBOOKED, host.root)
    if known and known.rows and not known.is_listed:
        guests = [named(u, guest_name(fleet, evidence, u)) for u, r in known.guests.items() if r]
        who = some_of(guests) if guests else "they"
        yield (
            f"it has not listed its domains since the reconciler started, so what {who} may be "
            "using stays taken until it does, or is retired"
        )


def _device_usage(host: Host, providers: Mapping[str, Provider]) -> dict[str, Usage]:
    """By the kind of card, since a rule can give a GPU or a VF any class."""
    sums: dict[str, Usage] = {}
    for uuid, card in cards_of(host).items():
        if card.kind not in ("gpu", "pf") or uuid not in providers:
            continue
        provider = host.opened(providers[uuid])
        unit = "vfs" if card.kind == "pf" else "gpus" if card.address in card.functions else "vgpus"
        for name in attachable_classes(card).intersection(provider.inventories):
            so_far = sums.get(unit, Usage(0, 0))
            used, capacity = provider.in_use(name), provider.inventories[name].capacity
            sums[unit] = Usage(so_far.used + used, so_far.capacity + capacity)
    return sums


def withheld_views(fleet: FleetView, evidence: Evidence, host: Host) -> Iterator[WithheldView]:
    def view(device: str, by: WithheldBy, reason: str, card: WantedProvider | None) -> WithheldView:
        name = provider_name(host.name, card.key) if card else None
        users = () if by == "agent" else tuple(users_of(fleet, host, device))
        whole = bool(card and card.address == device)
        names = {each: known for each in users if (known := guest_name(fleet, evidence, each))}
        return WithheldView(device, name, whole, by, reason, users, names)

    def card_of(device: str) -> WantedProvider | None:
        return next((each for each in cards_of(host).values() if device in parts_of(each)), None)

    for device, reason in sorted(host.withheld.items()):
        yield view(device, "operator", reason, card_of(device))
    for device, guest in sorted(host.unwiped.items()):
        who = named(guest, guest_name(fleet, evidence, guest))
        reason = f"it is for one use, and has not been wiped since {who} got it"
        yield view(device, "one_time_use", reason, card_of(device))
    for card in host.tree.providers:
        for device, reason in card.withheld.items():
            yield view(device, "agent", reason, card)


def _roots_for(fleet: FleetView, wanted: str) -> list[str]:
    """A host with its pool, or the tree of any provider."""
    host = lookup_host(fleet, wanted)
    if not host and (provider := lookup_provider(fleet, wanted)):
        return [provider.root]
    host = host or find_host(fleet, wanted)
    return [host.root, host.pool] if host.pool else [host.root]


def freshness_of(seen: HostEvidence | None, now: float) -> Freshness:
    return "unheard" if seen is None else "silent" if seen.is_silent(now) else "fresh"


def _in_display_order(item: tuple[str, Provider]) -> tuple[int, str]:
    """numa2 comes before numa10."""
    return len(item[1].name), item[1].name


def usage_of(providers: Iterable[Provider]) -> dict[str, Usage]:
    sums: dict[str, list[int]] = {}
    for provider in providers:
        for name, inventory in provider.inventories.items():
            summed = sums.setdefault(name, [0, 0])
            summed[0] += provider.used.get(name, 0)
            summed[1] += inventory.capacity
    return {name: Usage(*summed) for name, summed in sums.items()}


def _over_capacity(providers: Iterable[Provider]) -> Iterator[str]:
    for provider in providers:
        for name, used in provider.used.items():
            if (free := provider.unclaimed(name)) < 0:
                yield f"{provider.name} has {used} {name} in use, of {used + free}"


def _provider(tree: Tree, provider: Provider, host: Host | None) -> ProviderView:
    opened = host.opened(provider) if host else provider
    lost = host.vanished.get(provider.uuid) if host else None
    return ProviderView(
        provider.uuid,
        provider.name,
        tree.providers[provider.parent].name if provider.parent else None,
        provider.generation,
        {name: InventoryView(**asdict(each)) for name, each in opened.inventories.items()},
        usage_of([opened]),
        tuple(sorted(provider.traits)),
        provider.aggregates,
        tuple(lost.inventories) if lost else (),
        provider.unbooked,
        _drive(provider, host) if host else None,
    )


def _drive(provider: Provider, host: Host) -> Drive | None:
    drives = (each for each in host.tree.providers if each.drive)
    return next((e.drive for e in drives if provider_name(host.name, e.key) == provider.name), None)


def _guests(fleet: FleetView, tree: Tree, seen: HostEvidence) -> Iterator[GuestView]:
    consumers = consumers_on(fleet, tree.providers)
    for uuid in sorted({*consumers, *seen.domains, *seen.unreadable}):
        held = holdings_of(consumers[uuid], fleet) if uuid in consumers else {}
        if domain := seen.domains.get(uuid):
            yield GuestView(uuid, domain.name, domain.state, held)
        else:
            name = instance.name if (instance := fleet.get(INSTANCES, uuid)) else None
            yield GuestView(uuid, name, "unreadable" if uuid in seen.unreadable else None, held)


def _clashes(fleet: FleetView, clashes: Iterable[Clash]) -> tuple[ClashView, ...]:
    return tuple(identity.view_clash(fleet, each) for each in clashes if each.separated_as is None)
