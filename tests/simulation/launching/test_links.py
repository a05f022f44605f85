from collections import Counter

import pytest

from moorage_reconciler.instances import orders
from moorage_reconciler.instances.lifecycle import links
from tests.simulation.invariants import Violation
from tests.simulation.launching.linking import LinkedEvacuations, LinkedLaunches, LinkedMoves
from tests.simulation.launching.simulation import simulate
from tests.simulation.launching.test_launches import no_logs  # noqa: F401

SEEDS = {LinkedLaunches: 5000, LinkedMoves: 1000, LinkedEvacuations: 2000}
SEEDS_PER_TEST = 500
QUICK_SEEDS = 15

WITHOUT = {
    "waiting for the binding": [
        (orders, "with_connections", lambda _, order, __: order),
        (links, "are_connected", lambda *_: True),
    ],
    "waiting for the guest to go": [(links, "why_deletion_waits", lambda *_: None)],
    "following the guest": [(links, "_home", lambda *_: None)],
}


def test_a_quick_slice_holds_and_meets_every_step_and_fault():
    runs = (simulate(seed, kind) for kind in SEEDS for seed in range(QUICK_SEEDS))
    tally = sum(runs, Counter())
    met = [f"made {e}" for e in ("reserve", "connect", "activate", "disconnect", "release")]
    met += ["service away", "step refused", "answer lost", "killed in a step"]
    assert all(tally[each] for each in met), tally


@pytest.mark.parametrize("rule", WITHOUT)
def test_it_fails_without_any_one_rule(rule, monkeypatch):
    for part in WITHOUT[rule]:
        monkeypatch.setattr(*part)
    with pytest.raises(Violation):
        for seed in range(0, 1000, 2):
            simulate(seed, LinkedLaunches)


@pytest.mark.parametrize("seed", [3045, 3539])
def test_a_restored_launch_whose_port_is_gone_fails_at_once(seed):
    assert simulate(seed, LinkedLaunches)["restore"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "first"),
    [(kind, first) for kind, all in SEEDS.items() for first in range(0, all, SEEDS_PER_TEST)],
)
def test_every_seed_holds(kind, first):
    for seed in range(first, first + SEEDS_PER_TEST):
        simulate(seed, kind)
