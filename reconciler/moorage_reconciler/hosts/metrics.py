"""What monitoring is told of hosts. Only those in trouble are named, and only so many."""

import bisect
from collections import Counter

from moorage_reconciler.hosts.views import freshness_of
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.ledger.metrics import FleetWide, Metric, MetricSource
from moorage_reconciler.model.evidence import Evidence
from moorage_reconciler.model.fleet import Fleet, Steps
from moorage_reconciler.model.host import CLASHES, HOSTS
from moorage_reconciler.model.provider import PROVIDERS

MOST_NAMED = 50
"""For each trouble."""
_TROUBLES = ("silent", "incomplete", "cannot_build", "blocked", "vanished", "conflict")


def host_metrics(ledger: Ledger, evidence: Evidence) -> MetricSource:
    return FleetWide(ledger, lambda fleet: _gather(fleet, evidence, ledger.clock()))


def _gather(fleet: Fleet, evidence: Evidence, now: float) -> Steps[list[Metric]]:
    states = Counter({"fresh": 0, "silent": 0, "unheard": 0})
    counts, disabled = Counter[str](), 0
    named: dict[str, list[str]] = {each: [] for each in _TROUBLES}

    def note(trouble: str, name: str) -> None:
        """The first by name are kept, so that an alert's series lasts from scrape to scrape."""
        counts[trouble] += 1
        bisect.insort(named[trouble], name)
        del named[trouble][MOST_NAMED:]

    for position, host in enumerate(list(fleet.all(HOSTS))):
        seen = evidence.get(host.id)
        states[state := freshness_of(seen, now)] += 1
        disabled += host.disabled
        if state != "fresh":
            note("silent", host.name)
        elif seen and seen.incomplete:
            note("incomplete", host.name)
        if host.tree.cannot_build:
            note("cannot_build", host.name)
        if host.blocked is not None:
            note("blocked", host.name)
        if host.vanished:
            note("vanished", host.name)
        if position % 250 == 0:
            yield
    clashes = [each for each in fleet.all(CLASHES) if each.separated_as is None]
    for name in {(fleet.get(PROVIDERS, each.holder) or each).name for each in clashes}:
        note("conflict", name)
    series = {(name, trouble): 1 for trouble, names in named.items() for name in names}
    unnamed = {trouble: counts[trouble] - len(names) for trouble, names in named.items()}
    return [
        Metric("hosts", "Hosts, by how lately they reported.", states, "state"),
        Metric("hosts_disabled", "Disabled hosts.", disabled),
        Metric("reshapes_blocked", "Hosts whose tree cannot be applied.", counts["blocked"]),
        Metric("host_conflicts", "Agents refused for a taken name or a cloned ID.", len(clashes)),
        Metric(
            "host_trouble", f"The first {MOST_NAMED} that have it.", series, ("host", "trouble")
        ),
        Metric("host_trouble_unnamed", "Hosts that host_trouble leaves out.", unnamed, "trouble"),
    ]
