from collections import Counter

import pytest
import structlog

from moorage_reconciler.heal import findings
from moorage_reconciler.heal import healer as heal_service
from moorage_reconciler.heal.judge import planner as heal
from moorage_reconciler.heal.judge import rules as heal_rules
from moorage_reconciler.hosts import intake
from moorage_reconciler.hosts.sync_order import AgentSession
from moorage_reconciler.ledger import claims, draft
from moorage_reconciler.model.evidence import HostEvidence
from tests.simulation.invariants import Violation
from tests.simulation.simulation import simulate

SEEDS = 10_000
SEEDS_PER_TEST = 250
QUICK_SEEDS = 100

RULES = [
    name
    for name, rule in vars(heal_rules).items()
    if name.startswith("why_") and rule.__module__ == heal_rules.__name__
]
RULES.remove("why_keep")  # These two only gather other rules.
RULES.remove("why_reading_in_doubt")
WITHOUT = {
    **{name: (heal_rules, name, lambda *_: None) for name in RULES},
    "holds": (findings, "why_held", lambda *_: None),
    "release cap": (heal, "cap_releases", lambda found, *_: (found, [])),
    "recheck in the write": (heal_service, "rechecked", lambda planned, _: planned),
    "capacity check": (claims, "_check", lambda *_: None),
    "former owners": (heal_service, "remember_owners", lambda *_: None),
    "counting what is not in the books": (intake, "note_domains", lambda *_, **__: None),
    "claims for unlisted domains": (draft, "presume_use", lambda _host, old, *_, **__: old),
    "unread parts of a domain": (HostEvidence, "_with_unread_parts", lambda _, domain: domain),
    "order of scans": (AgentSession, "answer_unless_new", lambda *_: None),
}

# Where the search for a rare failure starts. It goes round all seeds, so a stale one only slows it.
FIRST_SEED = {
    "why_unheard": 140,
    "why_not_listed_since": 940,
    "why_maybe_on_dark_host": 164,
    "why_not_scanned_since": 140,
    "why_needed_to_start": 89,
    "unread parts of a domain": 343,
}


@pytest.fixture(autouse=True)
def no_logs():
    with structlog.testing.capture_logs():
        yield


def test_a_quick_slice_holds_and_meets_every_kind_of_repair_and_fault():
    tally = sum(map(simulate, range(QUICK_SEEDS)), Counter())
    repairs = ["release", "adopt", "move", "resize", "rewrite", "trim", "restore", "reshape"]
    faults = ["crash", "crash in a reshape", "refused", "claim refused", "lost every domain"]
    assert all(tally[each] for each in [*repairs, *faults]), tally


def test_a_seed_repeats_exactly():
    assert simulate(1) == simulate(1)


@pytest.mark.parametrize("rule", WITHOUT)
def test_it_fails_without_any_one_safety_rule(rule, monkeypatch):
    monkeypatch.setattr(*WITHOUT[rule])
    with pytest.raises(Violation):
        for step in range(2000):
            simulate((FIRST_SEED.get(rule, 0) + step) % 2000)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_PER_TEST))
def test_every_seed_holds(first):
    for seed in range(first, first + SEEDS_PER_TEST):
        simulate(seed)
