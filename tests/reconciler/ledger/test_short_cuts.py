"""What a draft does quickly is what it would do the long way."""

import contextlib
import importlib
import random

import pytest
from msgspec.structs import replace

from moorage_reconciler.ledger import claims
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.model.consumer import Allocation, Consumer
from moorage_reconciler.model.errors import Conflict
from moorage_reconciler.model.fleet import Fleet
from moorage_reconciler.model.provider import PROVIDERS, Inventory
from moorage_reconciler.model.tables import TABLES
from tests.support.ledgers import provider, uuid_of

HOST = provider("h1", VCPU=Inventory(30, max_unit=4), DISK_GB=Inventory(40, step_size=2))
NODE = provider("h1-numa0", HOST, VCPU=Inventory(9, reserved=1, allocation_ratio=1.5), PGPU=3)
OTHER = provider("h2", VCPU=Inventory(20, min_unit=2))


def fleet_of(*providers):
    fleet = Fleet(TABLES)
    fleet.apply({PROVIDERS: {each.uuid: each for each in providers}})
    return fleet


def random_claim(rng):
    pairs = [(each.uuid, name) for each in (HOST, NODE, OTHER) for name in each.inventories] * 4
    pairs += [(uuid_of("nowhere"), "VCPU"), (OTHER.uuid, "DISK_GB")]
    rows = [Allocation(*rng.choice(pairs), rng.randint(0, 5)) for _ in range(rng.randint(0, 3))]
    return Consumer(uuid_of(f"vm{rng.randrange(20)}"), "p", "u", tuple(rows))


@pytest.mark.parametrize("seed", range(3))
def test_a_new_claim_that_plainly_fits_is_written_like_any_other(seed):
    rng, fleet, short_cuts = random.Random(seed), fleet_of(HOST, NODE, OTHER), 0

    def outcome(write, *arguments):
        draft = Draft(fleet, now=1.0)
        try:
            draft.attempt(lambda draft: write(draft, *arguments))
        except Conflict as refusal:
            return {}, repr(refusal)
        return draft.changes, draft.batch

    for _ in range(1000):
        claim = random_claim(rng)
        short_cuts += claims._is_new_and_plainly_fits(Draft(fleet, 1.0), claim)
        written = outcome(claims.write_claims, [claim])
        assert written == outcome(claims._write_any, [claim], False, True)
        fleet.apply(written[0])
    assert short_cuts > 20


@pytest.mark.parametrize("seed", range(3))
def test_a_drafts_trees_are_those_that_its_commit_gives(seed):
    rng, fleet = random.Random(seed), fleet_of(HOST, NODE, OTHER)
    moved = replace(NODE, parent=OTHER.uuid, root=OTHER.uuid)
    writes = [
        *[lambda draft: claims.write_claims(draft, [random_claim(rng)])] * 5,
        lambda draft: draft.put(PROVIDERS, rng.choice([NODE, moved])),
        lambda draft: draft.put(PROVIDERS, replace(HOST, generation=rng.randrange(99))),
        lambda draft: draft.put(PROVIDERS, provider("spare", rng.choice([HOST, None]))),
        lambda draft: draft.delete(PROVIDERS, uuid_of("spare")),
    ]

    def trees(view):
        found = map(view.tree, (HOST.uuid, OTHER.uuid, uuid_of("spare")))
        return [tree and (tree.root, tree.providers) for tree in found]

    for _ in range(300):
        draft = Draft(fleet, now=1.0)
        for write in rng.choices(writes, k=3):
            with contextlib.suppress(Conflict):
                draft.attempt(write)
        drafted = trees(draft)
        fleet.apply(draft.changes)
        assert drafted == trees(fleet)


def test_no_index_reads_what_a_claim_changes_in_a_provider():
    """A fleet does not post a provider again after a claim. `TABLES` alone lacks some indexes."""
    importlib.import_module("moorage_reconciler.app.build")

    class WithoutUsage:
        def __getattr__(self, name):
            assert name in ("uuid", "name", "root", "parent", "inventories", "traits", "aggregates")
            return getattr(HOST, name)

    assert len(PROVIDERS.indexes) > 5
    for index in PROVIDERS.indexes:
        assert index.values(WithoutUsage()) == index.values(HOST)
