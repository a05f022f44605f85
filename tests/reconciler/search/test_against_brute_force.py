import random
from collections import Counter

import pytest
from msgspec.structs import replace

from moorage_reconciler.advice.explain.probe import probe_of
from moorage_reconciler.model.fleet import finish
from moorage_reconciler.model.provider import PROVIDERS
from moorage_reconciler.search import columns, index
from moorage_reconciler.search.bits import members
from moorage_reconciler.search.candidates import search
from moorage_reconciler.search.query import Query, RequestGroup
from tests.support.brute_force import all_candidates, as_key, candidates_by_root
from tests.support.claiming import candidates_in
from tests.support.ledgers import provider
from tests.support.random_fleets import (
    fleet_of,
    random_provider,
    random_providers,
    random_query,
    random_tree,
    with_random_usage,
)


def keys(candidates):
    return [as_key(each.allocations, each.mappings) for each in candidates]


def found(fleet, query):
    return Counter(keys(candidates_in(finish(search(fleet, query)))))


@pytest.mark.parametrize("seed", range(8))
def test_the_search_finds_every_candidate_once_and_nothing_else(seed):
    rng = random.Random(seed)
    answered = 0
    for _ in range(80):
        providers = random_providers(rng)
        fleet = fleet_of(providers)
        for _ in range(8):
            query = random_query(rng, providers)
            by_root = candidates_by_root(providers, query)
            expected = set().union(*by_root.values())
            assert found(fleet, query) == Counter(expected), query
            probe = finish(probe_of(fleet, {}, float))
            fitting = {probe.root(slot).uuid for slot in members(finish(probe.fitting(query)))}
            assert fitting == set(filter(by_root.get, by_root))
            limit = rng.randint(1, 12)
            limited = found(fleet, replace(query, limit=limit))
            assert limited.keys() <= expected
            assert limited.total() == len(limited) == min(limit, len(expected))
            answered += bool(expected)
    assert answered > 100


@pytest.mark.parametrize("seed", range(4))
def test_pruning_loses_nothing_on_crowded_symmetric_hosts(seed):
    rng = random.Random(seed)
    outcomes = Counter()
    for _ in range(40):
        providers = [root := provider("host")]
        for n in range(2):
            providers.append(switch := provider(f"switch{n}", root, VCPU=rng.choice([2, 3])))
            providers += [
                provider(f"gpu{n}{m}", switch, PGPU=rng.choice([2, 3, 3])) for m in range(2)
            ]
        asks = [{"PGPU": 1}, {"PGPU": 2}, {"PGPU": 2}, {"PGPU": 3}, {"VCPU": 1}, {"VCPU": 2}]
        groups = tuple(RequestGroup(str(n), rng.choice(asks)) for n in range(5))
        tied = [frozenset(rng.sample("01234", rng.randint(2, 3))) for _ in range(rng.randint(0, 2))]
        query = Query(groups, isolate=rng.random() < 0.3, same_subtree=tuple(tied))
        expected = all_candidates(providers, query)
        assert found(fleet_of(providers), query) == Counter(expected), query
        outcomes[bool(expected)] += 1
    assert min(outcomes[True], outcomes[False]) > 5


def random_change(rng, fleet):
    providers = list(fleet.all(PROVIDERS))
    chosen = rng.choice(providers)
    subtree = list(fleet.tree(chosen.root).subtree(chosen.uuid))
    outside = [each for each in providers if each not in subtree]
    match rng.choice(["use", "use", "edit", "add", "grow", "remove", "move"]):
        case "edit":
            field = rng.choice(["inventories", "traits", "aggregates"])
            value = getattr(random_provider(rng, sharing=0.5), field)
            changed = [replace(chosen, used={}, **{field: value})]
        case "add" if len(providers) < 12:
            changed = random_tree(rng, sharing=0.4)
        case "grow" if len(providers) < 12:
            changed = [random_provider(rng, chosen, sharing=0.4)]
        case "remove" if outside:
            return dict.fromkeys(each.uuid for each in subtree)
        case "move":
            parent = rng.choice([None, *outside])
            subtree[0] = replace(chosen, parent=parent and parent.uuid)
            root = parent.root if parent else chosen.uuid
            changed = [replace(each, root=root) for each in subtree]
        case _:
            changed = [with_random_usage(rng, chosen)]
    return {each.uuid: each for each in changed}


@pytest.mark.parametrize("seed", range(4))
def test_the_index_follows_the_fleet_and_a_snapshot_stays_as_it_was(seed):
    rng = random.Random(seed)
    fleet = fleet_of(random_providers(rng, sharing=0.4))
    for _ in range(400):
        providers = list(fleet.all(PROVIDERS))
        query = random_query(rng, providers)
        query = replace(query, groups=query.groups[-2:], same_subtree=())
        answer = finish(search(fleet, query))
        before = repr(answer.snapshot)
        for _ in range(rng.randint(1, 4)):
            fleet.apply({PROVIDERS: random_change(rng, fleet)})
        finish(search(fleet, query))
        assert Counter(keys(candidates_in(answer))) == Counter(all_candidates(providers, query)), (
            query
        )
        assert repr(answer.snapshot) == before


@pytest.mark.parametrize("seed", range(3))
def test_a_snapshot_is_searched_from_its_sources_index(seed, monkeypatch):
    monkeypatch.setattr(index, "_MOST_NEWCOMERS", 1)
    monkeypatch.setattr(columns, "_PAGE", 2)
    rng, answered = random.Random(seed), 0
    for _ in range(30):
        views = [fleet_of(random_providers(rng, sharing=0.3))]
        views.append(views[0].snapshot())
        for _ in range(8):
            changed, searched = rng.choice(views), rng.choice(views)
            changed.apply({PROVIDERS: random_change(rng, changed)})
            providers = list(searched.all(PROVIDERS))
            query = random_query(rng, providers)
            expected = all_candidates(providers, query)
            assert found(searched, query) == Counter(expected)
            answered += bool(expected)
    assert answered > 20
