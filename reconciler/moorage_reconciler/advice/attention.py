"""What needs an operator now. However many ask, the fleet is read once, and seldom if large."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from moorage_common.wire.attention import Attention, AttentionQuery, Concern, Concerns
from moorage_common.wire.heal import HealReport
from moorage_common.wire.move_plans import Loss
from moorage_common.wire.overview import Trouble
from moorage_reconciler.advice.applying.steps import host_name, summary_of
from moorage_reconciler.advice.overview import overview
from moorage_reconciler.advice.watch import Watch
from moorage_reconciler.hosts.guests import guest_name, hosts_with
from moorage_reconciler.hosts.identity import view_clash
from moorage_reconciler.instances.groups.status import violation_of
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.applied_plan import PLANS_BY_STATE
from moorage_reconciler.model.evidence import Evidence
from moorage_reconciler.model.fleet import Fleet, Steps
from moorage_reconciler.model.group import GROUPS
from moorage_reconciler.model.healing import HOLDS
from moorage_reconciler.model.host import CLASHES, HOSTS_BY_NAME, Host
from moorage_reconciler.model.instance import EVACUATIONS, INSTANCES_BY_STATUS, MOVES
from moorage_reconciler.model.lookup import find_host, lookup_host, lookup_provider
from moorage_reconciler.model.spread import whereabouts
from moorage_reconciler.scheduling.words import amounts_in_words, counted

_TIMES_KEPT = 50
"""An answer serves for so many times as long as it took, which leaves it 2% of a core."""
_SURVEYED = (
    *("silent", "cannot_build", "faulty", "clash", "hold", "group"),
    *("failed", "plan", "move", "withheld", "disabled"),
)
_JUDGED = ("drift", "unchecked")
_ON_THE_MAP = ("drift", "hold", "group")
_TROUBLES: dict[Trouble, tuple[str, str]] = {
    "silent": ("silent", "it has stopped reporting"),
    "unheard": ("silent", "it has not reported since the reconciler started"),
    "incomplete": ("faulty", "its agent could not read all of it"),
    "blocked": ("faulty", "its reported tree cannot be applied"),
    "vanished": ("faulty", "hardware is gone, but still allocated"),
    "over_capacity": ("faulty", "it is over capacity"),
    "cannot_build": ("cannot_build", "it cannot build guests"),
    "withheld": ("withheld", "a device is withheld, or waits to be wiped"),
    "disabled": ("disabled", "it takes no new guests"),
}

ByKind = Mapping[str, list[Concern]]


class FleetSurvey(NamedTuple):
    concerns: ByKind
    hosts: int
    usage: dict[str, tuple[int, int]]


class AttentionService:
    def __init__(
        self,
        ledger: Ledger,
        evidence: Evidence,
        preview_heal: Callable[[], Awaitable[HealReport]],
        losses: Watch[list[Loss]],
    ) -> None:
        async def surveyed() -> FleetSurvey:
            return await ledger.run(survey(ledger.fleet, evidence, ledger.clock()))

        async def judged() -> ByKind:
            return await ledger.run(_findings(await preview_heal()))

        self._ledger, self._losses = ledger, losses
        self._survey = Watch(ledger.clock, surveyed, lambda took: _TIMES_KEPT * took)
        self._drift = Watch(ledger.clock, judged, lambda took: _TIMES_KEPT * took)
        self.workers = [self._survey.work, self._drift.work]

    async def attention(self, query: AttentionQuery) -> Attention:
        host = query.host and _tree_name(self._ledger.fleet, query.host)
        surveyed, judged, lost = await asyncio.gather(
            self._survey.latest(query.again),
            self._drift.latest(query.again),
            self._losses.latest(query.again),
        )
        known: dict[str, tuple[list[Concern], float]] = {}
        if surveyed:
            known |= {kind: (surveyed[0].concerns[kind], surveyed[1]) for kind in _SURVEYED}
        if judged:
            known |= {kind: (judged[0][kind], judged[1]) for kind in _JUDGED}
        if lost:
            known["loss"] = await self._ledger.run(_losses(lost[0])), lost[1]
        return await self._ledger.run(
            _answer(known, surveyed[0] if surveyed else None, query, host)
        )


def _tree_name(fleet: Fleet, typed: str) -> str:
    provider = None if lookup_host(fleet, typed) else lookup_provider(fleet, typed)
    return fleet.trees[provider.root].root.name if provider else find_host(fleet, typed).name


def _answer(
    known: Mapping[str, tuple[list[Concern], float]],
    surveyed: FleetSurvey | None,
    query: AttentionQuery,
    host: str | None,
) -> Steps[Attention]:
    answers, by_host = [], defaultdict[str, list[str]](list)
    for kind in (*_JUDGED, *_SURVEYED, "loss"):
        concerns, age = known.get(kind, ([], 0.0))
        if host or query.guest:
            concerns = yield from _about(concerns, host, query.guest)
        for each in concerns if query.by_host and kind in _ON_THE_MAP else ():
            for name in each.hosts:
                if kind not in by_host[name]:
                    by_host[name].append(kind)
            yield
        total = len(concerns) if kind in known else None
        answers.append(Concerns(kind, total, tuple(concerns[: query.limit]), round(age, 1)))
    hosts, usage = (surveyed.hosts, surveyed.usage) if surveyed else (None, {})
    return Attention(tuple(answers), hosts, usage, dict(by_host))


def _about(concerns: list[Concern], host: str | None, guest: str | None) -> Steps[list[Concern]]:
    found = []
    for each in concerns:
        if (not host or host in each.hosts) and (not guest or guest in each.guests):
            found.append(each)
        yield
    return found


def survey(fleet: Fleet, evidence: Evidence, now: float) -> Steps[FleetSurvey]:
    found: dict[str, list[Concern]] = {kind: [] for kind in _SURVEYED}
    usage: dict[str, tuple[int, int]] = {}
    glances = (yield from overview(fleet, evidence, now)).hosts
    for glance in glances:
        for name, (used, capacity) in glance.usage.items():
            so_far = usage.get(name, (0, 0))
            usage[name] = so_far[0] + used, so_far[1] + capacity
        said: dict[str, list[str]] = {}
        for trouble in glance.troubles:
            kind, text = _TROUBLES[trouble]
            why = _why(fleet.find_one(HOSTS_BY_NAME, glance.name), trouble)
            said.setdefault(kind, []).append(why or text)
        for kind, texts in said.items():
            found[kind].append(Concern(glance.name, "; ".join(texts), (glance.name,)))
        yield
    for clash in list(fleet.all(CLASHES)):
        if clash.separated_as is None:
            view = view_clash(fleet, clash)
            hosts: tuple[str, ...] = (view.host_name,) if view.host_name else ()
            found["clash"].append(Concern(view.name, view.message, hosts))
        yield
    for plan in fleet.find(PLANS_BY_STATE, "open"):
        hosts = tuple(host_name(fleet, each) for each in plan.hosts)
        found["plan"].append(Concern(plan.title, summary_of(plan), hosts, id=plan.id))
        yield
    found["group"] = yield from _violated_groups(fleet)
    yield from _add_guests(fleet, evidence, found)
    return FleetSurvey(found, len(glances), usage)


def _why(host: Host | None, trouble: Trouble) -> str | None:
    if host is None:
        return None
    reasons = {"disabled": host.disabled_reason, "cannot_build": host.tree.cannot_build}
    return reasons.get(trouble)


def _violated_groups(fleet: Fleet) -> Steps[list[Concern]]:
    found = []
    for group in list(fleet.all(GROUPS)):
        places = whereabouts(fleet, group)
        if (violation := violation_of(fleet, group, places)) and violation.violated:
            guests = tuple(
                dict.fromkeys(e for together in violation.collocations for e in together)
            )
            trees = (fleet.tree(place.root) for guest in guests for place in places[guest])
            hosts = tuple(sorted({tree.root.name for tree in trees if tree}))
            name = f"{group.project} / {group.name}"
            found.append(Concern(name, violation.message, hosts, guests, group.id))
        yield
    return found


def _add_guests(fleet: Fleet, evidence: Evidence, found: ByKind) -> Steps[None]:
    def add(kind: str, guest: str, text: str, id: str | None = None) -> None:
        name, hosts = guest_name(fleet, evidence, guest), hosts_with(fleet, evidence, guest)
        found[kind].append(Concern(name or guest, text, hosts, (guest,), id))

    for hold in list(fleet.all(HOLDS)):
        add("hold", hold.consumer, f"{hold.who} undid run {hold.run}", hold.run)
        yield
    for failed in fleet.find(INSTANCES_BY_STATUS, "ERROR"):
        add("failed", failed.id, failed.fault.message if failed.fault else "it has failed")
        yield
    for index, stage, text in (
        (EVACUATIONS, "open", "it is being evacuated"),
        (MOVES, "begun", "it is moving"),
        (MOVES, "queued", "it waits for its turn to move"),
    ):
        for guest in list(fleet.keys_with(index, stage)):
            add("move", guest, text)
            yield


def _findings(report: HealReport) -> Steps[ByKind]:
    found: dict[str, list[Concern]] = {kind: [] for kind in _JUDGED}
    for each in report.findings:
        if each.standing != "ok":
            name = each.guest or each.consumer or ", ".join(each.hosts)
            guests = (each.consumer,) if each.consumer else ()
            kind = "drift" if each.standing == "drift" else "unchecked"
            found[kind].append(Concern(name, each.reason, each.hosts, guests))
        yield
    return found


def _losses(losses: list[Loss]) -> Steps[list[Concern]]:
    found = []
    for each in losses:
        text = f"{each.stranded} of its {counted(each.guests, 'guest')} would have nowhere to go"
        text += f", for want of {amounts_in_words(each.short)}" if each.short else ""
        if each.level == "host":
            found.append(Concern(each.name, text, (each.name,)))
        else:
            found.append(Concern(f"rack {each.name}", text))
        yield
    return found
