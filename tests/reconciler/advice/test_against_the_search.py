"""On seeded random fleets, explain and capacity agree with the search and with brute force."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from moorage_reconciler.advice.capacity.query import capacity_for_query
from moorage_reconciler.advice.explain.probe import probe_of
from moorage_reconciler.advice.explain.query import explain_query
from moorage_reconciler.advice.explain.words import query_string
from moorage_reconciler.api.v1.explain import query_from
from moorage_reconciler.model.fleet import finish
from moorage_reconciler.model.provider import PROVIDERS
from moorage_reconciler.search.candidates import search
from moorage_reconciler.search.query import RequestGroup
from moorage_reconciler.search.site import shares
from tests.support.brute_force import candidates_by_root
from tests.support.claiming import claim_until_refused
from tests.support.random_fleets import fleet_of, random_providers, random_query


def explained(fleet, query):
    return finish(explain_query(finish(probe_of(fleet, {}, float)), query))


def spoken_query(rng, providers):
    """One that a query string can say."""
    while True:
        query = replace(random_query(rng, providers), nested=True)
        if all(group != RequestGroup(group.suffix) for group in query.groups):
            return query_from(query_string(query))


def hosts_that_fit(providers, query):
    by_root = candidates_by_root(providers, query)
    return [each for each in providers if by_root.get(each.uuid)]


@pytest.mark.parametrize("seed", range(4))
def test_explain_never_disagrees_with_the_search_and_each_suggestion_works(seed):
    rng, seen = random.Random(seed), Counter()
    for _ in range(40):
        providers = random_providers(rng)
        fleet = fleet_of(providers)
        hosts = {each.name for each in providers if not (each.parent or shares(each))}
        for _ in range(6):
            query = spoken_query(rng, providers)
            answer = explained(fleet, query)
            assert answer.fits == bool(finish(search(fleet, query)).count), query
            fitting = {each.name for each in hosts_that_fit(providers, query)}
            assert answer.fitting == len(fitting & hosts or fitting), query
            assert sum(step.removed for step in answer.funnel) == len(hosts - fitting), query
            named = [miss.host for miss in answer.nearest_misses]
            named += [host for step in answer.funnel for host in step.examples]
            assert fitting.isdisjoint(named)
            assert all(miss.lacks for miss in answer.nearest_misses)
            for suggestion in answer.suggestions:
                then = hosts_that_fit(providers, query_from(suggestion.query))
                assert suggestion.host in {each.name for each in then}, (query, suggestion)
            seen["fits" if answer.fits else "helped" if answer.suggestions else "not helped"] += 1
            seen.update(step.reason for step in answer.funnel)
    assert seen["fits"] > 20
    assert seen["helped"] > 4 * seen["not helped"]
    assert len(seen) > 14, seen


@pytest.mark.parametrize("seed", range(3))
def test_no_amount_nearer_to_the_one_asked_for_would_fit(seed):
    rng, checked = random.Random(seed), 0
    for _ in range(100):
        providers = random_providers(rng)
        asked = rng.randint(1, 9)
        query = query_from(f"resources=VCPU:{asked}")
        answer = explained(fleet_of(providers), query)
        for suggestion in answer.suggestions:
            if "instead of" in suggestion.text:
                offered = sum(e.resources["VCPU"] for e in query_from(suggestion.query).groups)
                for nearer in range(1, 20):
                    if abs(nearer - asked) < abs(offered - asked):
                        assert not hosts_that_fit(providers, query_from(f"resources=VCPU:{nearer}"))
                checked += 1
    assert checked > 20


def roomier(rng, provider):
    times = rng.choice([1, 3, 7])
    grown = {
        name: replace(each, total=each.total * times) for name, each in provider.inventories.items()
    }
    return replace(provider, inventories=grown)


@pytest.mark.parametrize("seed", range(6))
def test_capacity_is_what_claiming_until_refusal_gives(seed):
    rng, counts = random.Random(seed), []
    for _ in range(50):
        providers = [roomier(rng, each) for each in random_providers(rng)]
        for _ in range(5):
            fleet, query = fleet_of(providers), random_query(rng, providers)
            probe = finish(probe_of(fleet, {}, float))
            answer = finish(capacity_for_query(probe, query))
            assert list(fleet.all(PROVIDERS)) == providers
            assert answer.fits == claim_until_refused(fleet, query), query
            assert all(each.guests > 0 for each in answer.stranded)
            assert all(each.enough_for >= answer.fits for each in answer.classes)
            counts.append(answer.fits)
    assert sum(count > 3 for count in counts) > 30
