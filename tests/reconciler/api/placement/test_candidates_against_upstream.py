"""Random fleets and queries, put to Moorage and to OpenStack Placement."""

import random

import pytest

from moorage_reconciler.model.provider import SHARES_VIA_AGGREGATE
from tests.support.candidate_requests import at_version, load, offered, query_string, unload
from tests.support.random_fleets import AGGREGATES, random_providers, random_query
from tests.support.server import Server
from tests.support.upstream import Upstream

FLEETS = 10
AGGREGATE = AGGREGATES[0]
TERMS = [
    *["resources=VCPU:1", "resources1=VCPU:1", "resources_A=DISK_GB:1", "group_policy=none"] * 3,
    *["resources=", "resources=VCPU", "resources=VCPU:0", "resources2=NOPE:1", "resources01=A:1"],
    *["required=", "required=NOPE", "required=COMPUTE_NODE", "required1=!COMPUTE_NODE"],
    *["required=COMPUTE_NODE,!COMPUTE_NODE", "required_A=in:COMPUTE_NODE,HW_CPU_X86_AVX"],
    *[f"member_of={AGGREGATE}", f"member_of1=!{AGGREGATE}", "member_of=x", "in_tree=x"],
    *[f"in_tree1={AGGREGATE}", "limit=0", "limit=3", "limit=x", "group_policy=x", "other=1"],
    *["root_required=NOPE", "root_required=COMPUTE_NODE,!COMPUTE_NODE", "root_required=in:A,B"],
    *["root_required=COMPUTE_NODE", "same_subtree=_A,1", "same_subtree=", "same_subtree=_B"],
]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with (
        Upstream(tmp_path_factory.mktemp("upstream")) as upstream,
        Server(tmp_path_factory.mktemp("moorage")) as moorage,
    ):
        yield moorage.http, upstream.http


def ask(servers, text, version):
    return [
        http.get(f"/allocation_candidates?{text}", headers=at_version(version)) for http in servers
    ]


def summaries(body):
    return {
        uuid: {key: sorted(value) if key == "traits" else value for key, value in each.items()}
        for uuid, each in body["provider_summaries"].items()
    }


def meets_a_known_bug(query, providers):
    sharing = [each for each in providers if SHARES_VIA_AGGREGATE in each.traits]
    lent = {name for each in sharing for name in each.inventories}
    classes = [name for group in query.groups for name in group.resources]
    for group in query.groups:
        if not group.resources:
            if group.in_tree or not (group.traits.required or group.aggregates.required):
                return True
        elif not group.suffix and len(query.groups) > 1:
            hosts_are_lost = lent.issuperset(group.resources)
            amounts_are_corrupted = any(classes.count(name) > 1 for name in group.resources)
            if hosts_are_lost or (query.isolate and amounts_are_corrupted):
                return True
    return False


def compare(servers, text, version):
    """Whether there were any candidates to compare."""
    ours, theirs = ask(servers, text, version)
    if theirs.status_code == 500:  # It can fail on a sharing provider that is not a root.
        assert ours.status_code == 200
        return False
    assert ours.status_code == theirs.status_code, (version, text)
    if ours.status_code != 200:
        return False
    assert offered(ours.json()) == offered(theirs.json()), (version, text)
    assert summaries(ours.json()) == summaries(theirs.json()), (version, text)
    return bool(offered(ours.json()))


def test_candidates_and_summaries_are_upstreams(servers):
    answered = 0
    for seed in range(FLEETS):
        rng = random.Random(seed)
        providers = random_providers(rng, sharing=0.2 * (seed % 2))
        consumers = [load(http, providers, rng) for http in servers]
        try:
            for _ in range(50):
                query = random_query(rng, providers)
                version = rng.choice([39, 39, rng.randint(25, 39), rng.randint(10, 39)])
                if not meets_a_known_bug(query, providers):
                    answered += compare(servers, query_string(query), version)
        finally:
            for http, made in zip(servers, consumers, strict=True):
                unload(http, providers, made)
    assert answered > 4 * FLEETS


def test_refusals_are_upstreams(servers):
    rng = random.Random(0)
    for _ in range(400):
        text = "&".join(dict.fromkeys(rng.sample(TERMS, rng.randint(0, 4))))
        version = rng.choice([39, rng.randint(33, 39), rng.randint(9, 39)])
        ours, theirs = ask(servers, text, version)
        if theirs.status_code == 500:
            continue
        assert ours.status_code == theirs.status_code, (version, text)
        if ours.status_code != 200:
            errors = [each.json()["errors"][0] | {"request_id": ""} for each in (ours, theirs)]
            if errors[0].get("code") == "placement.query.bad_value":
                for error in errors:  # These list a set, in any order.
                    error["detail"] = sorted(error["detail"])
            assert errors[0] == errors[1], (version, text)
