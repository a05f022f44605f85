import random

import pytest

from moorage_reconciler.model.fleet import finish
from moorage_reconciler.model.steps import in_order, list_of, those_of


@pytest.mark.parametrize("count", [0, 1, 999, 1000, 2000, 2500])
def test_lists_made_in_steps_are_the_plain_ones(count):
    rng = random.Random(count)
    items = [(rng.randrange(50), rng.random()) for _ in range(count)]
    assert finish(list_of(items)) == items
    assert finish(those_of(items, lambda each: each[0] % 2)) == [e for e in items if e[0] % 2]
    assert finish(in_order(items, lambda each: each[0])) == sorted(items, key=lambda e: e[0])
