"""A copy of the fleet on which moves are tried, made and taken back. `fit` decides every one."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, cast

from msgspec.structs import replace

from moorage_reconciler.advice.explain.probe import Probe
from moorage_reconciler.advice.plans.guests import GuestKind, GuestReader, MovableGuest, Obstacle
from moorage_reconciler.advice.plans.slots import HostSizes, HostSlot, HostState, changed
from moorage_reconciler.advice.plans.ways import LIVE, Passage, Passages
from moorage_reconciler.model.consumer import CONSUMERS, CONSUMERS_BY_PROVIDER, Rows
from moorage_reconciler.model.evidence import HostEvidence
from moorage_reconciler.model.fleet import Fleet, FleetView, Steps, Summary
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.provider import PROVIDERS, Provider, Tree
from moorage_reconciler.model.steps import in_order
from moorage_reconciler.model.table import Index, Table
from moorage_reconciler.scheduling.existing import stand_in
from moorage_reconciler.scheduling.filters import Circumstances, rule_for, why_stale
from moorage_reconciler.scheduling.placer import Assignment, Placer
from moorage_reconciler.scheduling.reasons import Refusal, Stage
from moorage_reconciler.scheduling.shape import Shape, shape_of
from moorage_reconciler.search.budget import TooMuchWork
from moorage_reconciler.search.site import shares
from moorage_reconciler.usage.packing import Pair

R = TypeVar("R")
S = TypeVar("S", bound=Summary)

NO_ROOM = Obstacle(Stage.ROOM, "no other host in service has room for it", lasts=True)
_NO_AGENT = Obstacle(Stage.UNTRIED, "the hosts with room for it have no agent", lasts=True)
_CROWDS = Obstacle(Stage.GROUP, "it would join another member of its placement group")
_UNREADABLE = Obstacle(0, "its domain could not be read, so its size is not known")
_UNCROWDED = (0, 0)
_HOSTS_BETWEEN_PAUSES = 32
MOST_FITS = 3_000_000


class MovePolicy(NamedTuple):
    cold: bool = True
    crowding: Literal["any", "no worse", "none"] = "any"
    """What a move may do to a best-effort group."""
    cool_down: float | None = None
    room_only: bool = False
    """For guests that would be started anew: marks, and whether they can migrate, do not count."""


class Landing(NamedTuple):
    """How one guest would get to one host, and what it would hold there."""

    to: HostSlot
    assignment: Assignment
    passage: Passage
    crowding: tuple[int, int] = _UNCROWDED

    @property
    def drawbacks(self) -> tuple[bool, bool, tuple[int, int]]:
        return self.passage.stops, bool(self.passage.by_hand), self.crowding

    def is_ideal_for(self, guest: MovableGuest) -> bool:
        stops_needlessly = self.passage.stops and not guest.holding.has_devices
        return self.crowding == _UNCROWDED and not stops_needlessly


class MadeMove(NamedTuple):
    guest: MovableGuest
    source: HostSlot
    landing: Landing
    reason: str
    rows: Rows
    pooled: Rows
    states: tuple[HostState, HostState]
    """These three are as they were before."""


class BrokenRule(NamedTuple):
    """It ends when so many of these guests have left their hosts."""

    text: str
    lacks: int
    guests: Sequence[MovableGuest]


class ScratchFleet(FleetView):
    """A host's tree is rebuilt only when it is asked about again, and an undo restores the old one.

    As a view it is for `Placer`: its providers and trees follow the moves.
    """

    def __init__(self, probe: Probe, live: Fleet, policy: MovePolicy) -> None:
        """Only the index of `live` is read, for which of the probe's claims to look at."""
        self.probe, self.fleet, self.policy = probe, probe.fleet, policy
        self.slots: list[HostSlot] = []
        self.by_root: dict[str, HostSlot] = {}
        self.moves: list[MadeMove] = []
        self.imagined: list[str] = []
        self.evidence: dict[str, HostEvidence] = {}
        """As it was when each host was read, since a long plan must not see hosts fall silent."""
        self._live, self._reader = live, GuestReader(probe.fleet)
        self._passages = Passages(probe, policy.cold)
        self._kinds: dict[Hashable, GuestKind] = {}
        self._pools: Counter[Pair] = Counter()
        self._lifted: Rows = ()
        self._anyone = Circumstances(self.evidence, probe.now)
        self._member: tuple[MovableGuest, Circumstances] | None = None
        self._sizes = HostSizes()
        self._fits = 0

    def read_hosts(self, roots: Iterable[str] | None = None) -> Steps[None]:
        yield from self.probe.read_hosts()
        trees = self.fleet.trees.values() if roots is None else map(self.fleet.trees.get, roots)
        hosts = (tree for tree in trees if tree and not shares(tree.root))
        for tree in (yield from in_order(hosts, lambda each: each.root.name)):
            self.add_host(tree, self.probe.lent_to(self.fleet, tree))
            if not len(self.slots) % _HOSTS_BETWEEN_PAUSES:
                yield

    def add_host(self, tree: Tree, lenders: Sequence[Provider]) -> None:
        probe, host = self.probe, self.probe.hosts.get(tree.root.uuid)
        if host and (seen := probe.evidence.get(host.id)):
            self.evidence[host.id] = seen
        stale = host and why_stale(host, self.evidence, probe.now)
        slot = HostSlot(len(self.slots), tree, host, lenders, bool(stale), self._sizes)
        self.slots.append(slot)
        self.by_root[tree.root.uuid] = slot

    @property
    def in_service(self) -> list[HostSlot]:
        return [slot for slot in self.slots if slot.in_service]

    def guests_on(self, slot: HostSlot) -> list[MovableGuest]:
        if slot.guests is None:
            index = self._live.postings(CONSUMERS_BY_PROVIDER)
            claims = (uuid for each in slot.base.providers for uuid in index.get(each, ()))
            slot.guests = self._reader.on(slot.base, slot.number, claims)
            for guest in slot.guests:
                guest.obstacle = self._obstacle(guest, slot)
        here = [each for each in slot.guests if each.at == slot.number]
        if slot.arrivals:
            here = list({*here, *(each for each in slot.arrivals if each.at == slot.number)})
            here.sort(key=lambda each: each.uuid)
        return here

    def kind_of(self, guest: MovableGuest) -> GuestKind:
        """Ask before it first moves."""
        if guest.kind is None:
            if (kind := self._kinds.get(likeness := self._reader.likeness(guest))) is None:
                request, built = self._reader.request_for(guest)
                needs_agent = bool(guest.instance and guest.instance.request)
                kind = self._kinds[likeness] = self.kind(
                    shape_of(request, built=built), needs_agent
                )
            guest.kind = kind
        return guest.kind

    def kind(self, shape: Shape, needs_agent: bool) -> GuestKind:
        if (shape, needs_agent) not in self._kinds:
            placer = Placer(shape, lent_to=lent_now)
            self._kinds[shape, needs_agent] = GuestKind.of(placer, needs_agent)
        return self._kinds[shape, needs_agent]

    def fit(self, guest: MovableGuest, to: HostSlot) -> Landing | Obstacle:
        """`Placer.fit`, with its lasting half remembered, and then whether the guest gets there."""
        found = self.assign(guest, to, given := self.circumstances(guest))
        if isinstance(found, Obstacle):
            return found
        if self.policy.room_only:
            return Landing(to, found, LIVE)
        crowding = _UNCROWDED
        if given.rule and (crowding := given.rule.crowding(to.place)) != _UNCROWDED:
            now = given.rule.crowding(self.slots[guest.at].place)
            allowed = {"any": crowding, "no worse": now, "none": _UNCROWDED}
            if crowding > allowed[self.policy.crowding]:
                return _CROWDS
        passage = self._passages.of(guest, self.slots[guest.home], to, found)
        return passage if isinstance(passage, Obstacle) else Landing(to, found, passage, crowding)

    def assign(
        self, guest: MovableGuest, to: HostSlot, given: Circumstances
    ) -> Assignment | Obstacle:
        """Its disk in a pool is not counted twice."""
        kind, self._lifted = guest.kind or self.kind_of(guest), guest.pooled
        found = self.place(kind, to, given)
        self._lifted = ()
        return found

    def violations(self) -> Iterable[BrokenRule]:
        """Of rules that are not in the fleet's records, such as Nova's server groups."""
        return ()

    def place(self, kind: GuestKind, to: HostSlot, given: Circumstances) -> Assignment | Obstacle:
        host, found = self.lasting_fit(kind, to, to.state)
        if isinstance(found, Assignment) and (
            refusal := kind.placer.why_not_now(self, host, given)
        ):
            return _refused(refusal, lasts=False)
        return found

    def lasting_fit(
        self, kind: GuestKind, to: HostSlot, state: HostState
    ) -> tuple[Host, Assignment | Obstacle]:
        if known := state.known.get(kind):
            return cast(tuple[Host, Assignment | Obstacle], known)
        self._fits += 1
        if self._fits > MOST_FITS:
            raise TooMuchWork(f"The plan was stopped after trying {MOST_FITS:,} placements.")
        shape, tree = kind.placer.shape, to.tree_in(state)
        host = to.host or self._stand_in(to, tree, shape)
        # A disk on one of the host's own providers is read through this view.
        now, to.state = to.state, state
        fitted = kind.placer.lasting_fit(self, host, tree)
        to.state = now
        borrows = not to.lent.isdisjoint(shape.extra_totals)
        answer = _refused(fitted, lasts=not borrows) if isinstance(fitted, Refusal) else fitted
        if isinstance(answer, Assignment) and kind.needs_agent and to.host is None:
            answer = _NO_AGENT
        if not borrows:
            state.known[kind] = host, answer
        return host, answer

    def circumstances(self, guest: MovableGuest) -> Circumstances:
        if not (guest.instance and guest.instance.group):
            return self._anyone
        if self._member is None or self._member[0] is not guest:
            self._member = guest, self._anyone._replace(rule=rule_for(self.fleet, guest.instance))
        return self._member[1]

    def move(self, guest: MovableGuest, landing: Landing, reason: str) -> None:
        source, to, assignment = self.slots[guest.at], landing.to, landing.assignment
        states = source.state, to.state
        self.moves.append(
            MadeMove(guest, source, landing, reason, guest.rows, guest.pooled, states)
        )
        rows, pooled = assignment.allocations + assignment.idle_threads, cast(Rows, ())
        if to.lent:
            pooled = tuple([row for row in rows if row.provider not in to.base.providers])
            rows = tuple([row for row in rows if row.provider in to.base.providers])
        source.state, to.state = source.state.after(guest.rows, -1), to.state.after(rows, 1)
        to.arrivals.append(guest)
        self._put(guest, to, rows, pooled)

    def undo(self, keep: int = 0) -> None:
        """Take back all but the first `keep` moves."""
        while len(self.moves) > keep:
            guest, source, landing, _, rows, pooled, states = self.moves.pop()
            source.state, landing.to.state = states
            landing.to.arrivals.pop()
            self._put(guest, source, rows, pooled)

    def take_back(self, keep: int = 0) -> Steps[None]:
        """`undo`, for many moves."""
        while len(self.moves) > keep:
            self.undo(max(keep, len(self.moves) - _HOSTS_BETWEEN_PAUSES))
            yield

    def settle(self) -> None:
        """Bring the usage in the probe's fleet up to the moves. That is the end of this copy."""
        providers = self.fleet.records(PROVIDERS)
        now = changed(providers, self._pools)
        for slot in self.slots:
            if slot.state.added:
                now |= changed(providers, slot.state.added)
        self.fleet.apply({PROVIDERS: now})

    def _put(self, guest: MovableGuest, to: HostSlot, rows: Rows, pooled: Rows) -> None:
        source, size = self.slots[guest.at], guest.holding.size
        for slot, sign in ((source, -1), (to, 1)):
            if not (guest.to_start and slot.number == guest.home):
                slot.vcpus += sign * size.vcpus
                slot.ram_mb += sign * size.ram_mb
        if pooled != guest.pooled:
            for each, sign in ((guest.pooled, -1), (pooled, 1)):
                for row in each:
                    self._pools[row.provider, row.resource_class] += sign * row.amount
        guest.at, guest.rows, guest.pooled = to.number, rows, pooled
        # A group's rule finds its members by their claims.
        if guest.group and (claim := self.fleet.get(CONSUMERS, guest.uuid)):
            moved = replace(claim, allocations=(*guest.elsewhere, *rows, *pooled))
            self.fleet.apply({CONSUMERS: {guest.uuid: moved}})
            self._member = None

    def _obstacle(self, guest: MovableGuest, slot: HostSlot) -> Obstacle | None:
        if not (guest.rows or guest.pooled or guest.to_start):
            return _UNREADABLE
        if self.policy.room_only:
            return None
        cool_down = self.policy.cool_down
        since = self.probe.now - cool_down if cool_down else None
        return self._reader.obstacle(guest, since) or self._passages.obstacle(guest, slot)

    def _stand_in(self, slot: HostSlot, tree: Tree, shape: Shape) -> Host:
        if shape.disk_gb:
            return stand_in(tree, lent_now(self, tree), shape.disk_gb)
        if slot.stand_in is None:
            slot.stand_in = stand_in(tree, (), 0)
        return slot.stand_in

    def get(self, table: Table[R], key: str) -> R | None:
        found = self.fleet.get(table, key)
        if not isinstance(found, Provider):
            return found
        if slot := self.by_root.get(found.root):
            return cast(R, slot.tree_in(slot.state).providers[key])
        added = {(key, name): self._pools.get((key, name), 0) for name in found.inventories}
        for row in self._lifted:
            if row.provider == key:
                added[key, row.resource_class] = (
                    added.get((key, row.resource_class), 0) - row.amount
                )
        return cast(R, changed({key: found}, added).get(key, found))

    def tree(self, root: str) -> Tree | None:
        slot = self.by_root.get(root)
        return slot.tree_in(slot.state) if slot else self.fleet.tree(root)

    def all(self, table: Table[R]) -> Collection[R]:
        return self.fleet.all(table)

    def find(self, index: Index[R], value: str) -> list[R]:
        return self.fleet.find(index, value)

    def values(self, index: Index[Any]) -> Iterable[str]:
        return self.fleet.values(index)

    def summary(self, kind: type[S]) -> S:
        return self.fleet.summary(kind)


def lent_now(fleet: FleetView, tree: Tree) -> list[Provider]:
    lenders = cast(ScratchFleet, fleet).by_root[tree.root.uuid].lenders
    return [fleet.get(PROVIDERS, each.uuid) or each for each in lenders]


def _refused(refusal: Refusal, lasts: bool) -> Obstacle:
    why = NO_ROOM.why if refusal.stage is Stage.ROOM else refusal.for_tenant
    return Obstacle(refusal.stage, why, lasts=lasts)
