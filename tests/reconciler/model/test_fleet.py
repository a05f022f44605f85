"""Snapshots and indexes, against plain copies of the records."""

import random

import pytest

from moorage_common.wire.domain import DomainList
from moorage_reconciler.model import evidence as evidence_module
from moorage_reconciler.model.consumer import CONSUMERS, CONSUMERS_BY_PROVIDER
from moorage_reconciler.model.evidence import Evidence, Scan
from moorage_reconciler.model.fleet import Fleet, finish
from moorage_reconciler.model.provider import PROVIDERS
from tests.support.agents import domain
from tests.support.ledgers import consumer, provider, uuid_of

HOSTS = ["h0", "h1", "h2"]


def random_claims(rng, guests, count):
    changed = {}
    for name in rng.sample(guests, count):
        held = {host: {"VCPU": rng.randint(1, 9)} for host in rng.sample(HOSTS, rng.randint(1, 2))}
        changed[uuid_of(name)] = consumer(name, held) if rng.random() < 0.7 else None
    return changed


def patched(records, changed):
    return {key: each for key, each in (records | changed).items() if each}


def check(fleet, claims, keys):
    assert fleet.count(CONSUMERS) == len(claims)
    assert [fleet.get(CONSUMERS, key) for key in keys] == [claims.get(key) for key in keys]
    for host in map(uuid_of, HOSTS):
        found = sorted(fleet.find(CONSUMERS_BY_PROVIDER, host), key=lambda each: each.uuid)
        assert found == [each for _, each in sorted(claims.items()) if host in each.by_provider()]


@pytest.mark.parametrize("seed", range(4))
def test_a_snapshot_and_its_source_leave_each_other_alone(seed):
    rng, guests = random.Random(seed), [f"vm{n}" for n in range(120)]
    keys, views = [*map(uuid_of, guests)], [[Fleet([PROVIDERS, CONSUMERS]), {}]]
    for _ in range(60):
        view = rng.choice([views[0], rng.choice(views)])
        if (choice := rng.random()) < 0.1:
            views.append([view[0].snapshot(), view[1]])
        elif choice < 0.15:
            assert view[0].records(CONSUMERS) == view[1]
        else:
            view[0].apply({CONSUMERS: (changed := random_claims(rng, guests, 20))})
            view[1] = patched(view[1], changed)
        check(*rng.choice(views), keys)
    assert len(views) > 2
    for fleet, claims in views:
        check(fleet, claims, keys)


def test_a_snapshot_keeps_the_trees_as_they_were():
    fleet, root = Fleet([PROVIDERS]), provider("h1")
    fleet.apply({PROVIDERS: {root.uuid: root}})
    then = fleet.snapshot()
    fleet.apply({PROVIDERS: {each.uuid: each for each in (provider("n", root), provider("h2"))}})
    assert (list(then.tree(root.uuid).providers), then.tree(uuid_of("h2"))) == ([root.uuid], None)
    assert (list(then.trees), len(fleet.trees)) == ([root.uuid], 2)


@pytest.mark.parametrize("used_meanwhile", [False, True])
def test_an_index_that_is_built_in_steps_has_the_writes_made_meanwhile(used_meanwhile):
    rng, guests = random.Random(1), [f"vm{n}" for n in range(4000)]
    fleet, claims = Fleet([CONSUMERS]), patched({}, random_claims(rng, guests, 3800))
    fleet.apply({CONSUMERS: claims})
    pauses = 0
    for pauses, _ in enumerate(fleet.build_index(CONSUMERS_BY_PROVIDER), 1):
        fleet.apply({CONSUMERS: (changed := random_claims(rng, guests, 200))})
        claims = patched(claims, changed)
        if used_meanwhile and pauses == 2:
            check(fleet, claims, [])
    assert pauses > 1
    finish(fleet.build_indexes())
    check(fleet, claims, [])


@pytest.mark.parametrize("seed", range(5))
def test_a_snapshot_of_the_evidence_keeps_what_was_seen(seed, monkeypatch):
    monkeypatch.setattr(evidence_module, "_MOST_REMEMBERED", 4)
    monkeypatch.setattr(evidence_module, "_FORGOTTEN_AT_ONCE", 2)
    rng, evidence, guests = random.Random(seed), Evidence(), [f"vm{n}" for n in range(8)]
    evidence.expect(HOSTS)

    def contents(view):
        of_guests = [(view.hosts_listing(e), view.departures(e)) for e in map(uuid_of, guests)]
        return dict(view), len(view), [(e in view, view.of(e)) for e in HOSTS], of_guests

    taken = []
    for now in range(60):
        if now % 7 == 0:
            taken.append((evidence.snapshot(), contents(evidence)))
        host, listed = rng.choice(HOSTS), DomainList(tuple(map(domain, rng.sample(guests, 2))))
        if rng.random() < 0.2:
            evidence.pop(host, None)
        else:
            incomplete = rng.choice([{}, {}, {"domains": ("away",)}])
            scan = Scan(now, rng.choice([now, None]), 60.0, incomplete, listed)
            evidence[host] = evidence.of(host).after(scan)
        assert set(evidence.unlisted()) == {e for e in HOSTS if not evidence.has_listed(e)}
    assert all(contents(snapshot) == then for snapshot, then in taken)
