from collections import Counter

import pytest

from moorage_reconciler.instances import builds
from moorage_reconciler.instances.evacuation import service
from moorage_reconciler.instances.lifecycle import evacuation
from tests.simulation.invariants import Violation
from tests.simulation.launching.evacuating import EvacuatingSimulation
from tests.simulation.launching.simulation import simulate
from tests.simulation.launching.test_launches import no_logs  # noqa: F401

SEEDS = 20_000
SEEDS_PER_TEST = 1000
QUICK_SEEDS = 80


async def _no_fencing(*_):
    return "nothing"


WITHOUT = {
    "powering the host off": (service.EvacuationService, "_power_off", _no_fencing, 2),
    "refusing leave": (builds, "may_restart", lambda *_: True, 24),
    "leaving stopped guests off": (evacuation, "should_run", lambda _: True, 228),
}


def test_a_quick_slice_holds_and_meets_every_kind_of_fault_and_end():
    tally = sum((simulate(each, EvacuatingSimulation) for each in range(QUICK_SEEDS)), Counter())
    met = ["fenced", "FENCE_FAILED", "HOST_REPORTS", "did stand-by", "did take-over", "restarted"]
    met += ["failed an evacuation", "cleaned unasked", "restore", "crash", "late"]
    assert all(tally[each] for each in met), tally


@pytest.mark.parametrize("rule", WITHOUT)
def test_it_fails_without_any_one_rule(rule, monkeypatch):
    *patch, first = WITHOUT[rule]
    monkeypatch.setattr(*patch)
    with pytest.raises(Violation):
        for seed in range(first, first + 5000):
            simulate(seed, EvacuatingSimulation)


@pytest.mark.parametrize("seed", [3796, 5159])
def test_a_host_that_comes_back_starts_nothing_until_the_evacuation_is_called_off(seed):
    assert simulate(seed, EvacuatingSimulation)["asked start"]


def test_an_order_that_a_restore_has_undone_removes_no_guests_only_disk():
    assert simulate(16669, EvacuatingSimulation)["kept the only disk"]


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_PER_TEST))
def test_every_seed_holds(first):
    for seed in range(first, first + SEEDS_PER_TEST):
        simulate(seed, EvacuatingSimulation)
