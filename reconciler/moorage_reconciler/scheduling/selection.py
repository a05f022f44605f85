"""Choosing hosts for an instance.

The order is: how well its group is spread, then NUMA locality, then the weighers' score. Hosts are
visited by locality and score, so the walk ends once it has enough that crowd its group least.
"""

from bisect import insort
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import islice
from operator import attrgetter

from msgspec import Struct

from moorage_reconciler.model.census import Place
from moorage_reconciler.model.evidence import Evidence
from moorage_reconciler.model.fleet import FleetView, Steps
from moorage_reconciler.model.host import HOSTS, Host
from moorage_reconciler.model.instance import Fault, FaultCode, Instance
from moorage_reconciler.scheduling.filters import Circumstances, rule_for
from moorage_reconciler.scheduling.fitting import Locality
from moorage_reconciler.scheduling.placer import Assignment, Placer
from moorage_reconciler.scheduling.prospects import Prospects, RankedHost, TooManyHostsToAsk
from moorage_reconciler.scheduling.reasons import Refusal
from moorage_reconciler.scheduling.shape import Shape, shape_of

_MOST_NEW_ANSWERS = 64
_HOSTS_IN_A_STEP = 200
_UNCROWDED = (0, 0)
_TAKEN = Refusal("too_little_free", "its room could not be claimed")
_root_of = attrgetter("host.root")


class Choice(Struct, frozen=True):
    merit: tuple[tuple[int, int], Locality]
    host: Host
    offer: Assignment


class Selection:
    """One instance's view of the hosts at one moment."""

    def __init__(
        self,
        fleet: FleetView,
        evidence: Evidence,
        instance: Instance,
        now: float,
        shape: Shape | None = None,
    ) -> None:
        """Give the instance's `shape` if it is at hand."""
        assert instance.request is not None
        self.shape = shape or shape_of(instance.request, built=instance.launcher == "moorage")
        self._fleet = fleet
        self._asked = 0
        self._rule = rule_for(fleet, instance)
        self._given = Circumstances(evidence, now, instance.tried, self._rule)

    @cached_property
    def _placer(self) -> Placer:
        """A walk replaces it with the one that like requests share."""
        return Placer(self.shape)

    def shortlist(self, prospects: Prospects, length: int, but: Collection[str]) -> list[Choice]:
        """The best hosts, in order."""
        self._placer = prospects.placer
        if (rule := self._rule) is None:
            return self._first_offers(prospects, length, but)
        choices: list[Choice] = []
        least = rule.least_crowding(self._fleet.all(HOSTS))

        def worth_asking(host: Host) -> bool:
            beaten = len(choices) == length and self._crowding(host) >= choices[-1].merit[0]
            return not (beaten or host.id in but or self._why_not_now(host))

        def skip(lane: Sequence[RankedHost], start: int) -> int:
            roots = map(_root_of, map(lane.__getitem__, range(start, len(lane))))
            worst = choices[-1].merit[0] if len(choices) == length else None
            return start + rule.leading_crowded(roots, worst, len(lane) - start)

        for host, offer in prospects.offers(worth_asking, self._answer, skip, rule.standing_bar):
            choice = Choice((self._crowding(host), offer.locality), host, offer)
            insort(choices, choice, key=lambda each: each.merit)
            del choices[length:]
            if len(choices) == length and choices[-1].merit[0] == least:
                break
        return choices

    def _first_offers(
        self, prospects: Prospects, length: int, but: Collection[str]
    ) -> list[Choice]:
        """Without a group, hosts come in their final order."""
        why_not_now, fleet, given = self._placer.why_not_now, self._fleet, self._given

        def worth_asking(host: Host) -> bool:
            return not (host.id in but or why_not_now(fleet, host, given))

        offers = islice(prospects.offers(worth_asking, self._answer, None), length)
        return [Choice((_UNCROWDED, offer.locality), host, offer) for host, offer in offers]

    def refusals(self, hosts: Iterable[RankedHost], placer: Placer) -> Steps[Counter[Refusal]]:
        """How many hosts each reason rules out, for when none of them can be claimed."""
        self._placer, counts = placer, Counter[Refusal]()
        for position, each in enumerate(hosts):
            known = each.answers.get(self.shape.key)
            answer = known or each.ask(self._fleet, placer)
            why = answer if isinstance(answer, Refusal) else self._why_not_now(each.host)
            counts[why or _TAKEN] += 1
            if not known or position % _HOSTS_IN_A_STEP == 0:
                yield
        return counts

    def judge(self, host: Host) -> Choice | Refusal:
        """Every filter, afresh."""
        answer = self._placer.fit(self._fleet, host, self._given)
        if isinstance(answer, Refusal):
            return answer
        return Choice((self._crowding(host), answer.locality), host, answer)

    def _answer(self, ranked: RankedHost) -> Assignment | Refusal:
        if (answer := ranked.answers.get(self.shape.key)) is None:
            self._asked += 1
            if self._asked > _MOST_NEW_ANSWERS:
                raise TooManyHostsToAsk
            answer = ranked.ask(self._fleet, self._placer)
        return answer

    def _crowding(self, host: Host) -> tuple[int, int]:
        return self._rule.crowding(Place.of(host)) if self._rule else _UNCROWDED

    def _why_not_now(self, host: Host) -> Refusal | None:
        return self._placer.why_not_now(self._fleet, host, self._given)


def no_valid_host(refusals: Counter[Refusal], now: float) -> Fault:
    """The tenant learns what stopped the hosts that got furthest; an administrator, everything."""
    hosts = Counter[tuple[int, str]]()
    for refusal, count in refusals.items():
        hosts[refusal.stage, refusal.for_tenant] += count
    ordered = sorted(hosts, reverse=True)
    last = sorted(told for stage, told in ordered if stage == ordered[0][0])
    reason = ", or ".join(last) or "no host is available"
    detail = "; ".join(f"{hosts[each]} ruled out: {each[1]}" for each in ordered)
    message = f"No valid host was found: {reason}."
    return Fault(FaultCode.NO_VALID_HOST, message, detail or "no host has registered", now)
