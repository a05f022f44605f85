"""What a placer and a tree's reading remember, against working everything out afresh."""

import random

import pytest
from msgspec.structs import replace

from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.instance import Request
from moorage_reconciler.model.provider import PROVIDERS, Tree
from moorage_reconciler.scheduling.cells import carry_over
from moorage_reconciler.scheduling.fitting import Fitting
from moorage_reconciler.scheduling.placer import Placer
from moorage_reconciler.scheduling.shape import shape_of
from tests.support.odd_fleets import MARKS, odd_flavor, odd_fleet


def changed(rng, provider):
    """Mostly in what is used of one class."""
    if not provider.inventories or rng.random() < 0.1:
        return replace(provider, traits=frozenset(rng.sample(sorted(MARKS), 1)))
    name, inventory = rng.choice(list(provider.inventories.items()))
    if rng.random() < 0.1:
        limited = replace(inventory, max_unit=rng.randint(1, 50))
        return replace(provider, inventories=provider.inventories | {name: limited})
    return replace(provider, used=provider.used | {name: rng.choice([0, 0, inventory.total - 6])})


@pytest.mark.parametrize("seed", range(3))
def test_nothing_that_is_remembered_changes_an_answer(seed, monkeypatch):
    rng, solved, carried, best = random.Random(seed), [], 0, Fitting.best
    monkeypatch.setattr(Fitting, "best", lambda *given: solved.append(given[0]) or best(*given))
    remembered = 0
    for _ in range(40):
        fleet, shape = odd_fleet(rng, size=1), shape_of(Request(odd_flavor(rng)), built=True)
        placer, (host,) = Placer(shape), fleet.all(HOSTS)
        for _ in range(25):
            before, new = fleet.tree(host.root), changed(rng, rng.choice([*fleet.all(PROVIDERS)]))
            fleet.apply({PROVIDERS: {new.uuid: new}})
            carry_over(before, tree := fleet.tree(host.root))
            carried += tree.reading is not None
            afresh = Placer(shape).lasting_fit(fleet, host, Tree(tree.root, tree.providers))
            had_to_solve = len(solved)
            assert placer.lasting_fit(fleet, host, tree) == afresh
            remembered += had_to_solve > 0 and len(solved) == had_to_solve
            solved.clear()
    assert carried > 500
    assert remembered > 200
