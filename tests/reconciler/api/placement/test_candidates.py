"""Where GET /allocation_candidates is not as OpenStack Placement has it, and its limits."""

import random

import pytest
from msgspec.structs import replace

from moorage_reconciler.model.provider import SHARES_VIA_AGGREGATE, Inventory
from tests.support.candidate_requests import at_version, load, offered, unload
from tests.support.ledgers import provider, uuid_of
from tests.support.server import Server

AVX, SSD = "HW_CPU_X86_AVX", "STORAGE_DISK_SSD"
RACK = (uuid_of("rack"),)
NAMES = {uuid_of(name): name for name in ("a", "b", "a0", "a1", "pool")}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("moorage")) as running:
        yield running


@pytest.fixture
def given(server):
    loaded = []

    def given(*providers):
        loaded.append((providers, load(server.http, providers, random.Random(0))))

    yield given
    for each in loaded:
        unload(server.http, *each)


@pytest.fixture
def ask(server):
    return lambda text, version=39: server.http.get(
        f"/allocation_candidates?{text}", headers=at_version(version)
    )


def amounts(response):
    """Each candidate in words, such as `a VCPU 3, pool DISK_GB 1`."""
    return sorted(
        ", ".join(sorted(f"{NAMES[uuid]} {name} {amount}" for uuid, name, amount in rows))
        for rows, _ in offered(response.raise_for_status().json()).elements()
    )


def mapped(response, suffix):
    requests = response.raise_for_status().json()["allocation_requests"]
    return sorted(NAMES[each["mappings"][suffix][0]] for each in requests)


@pytest.mark.parametrize("policy", ["", "&group_policy=none", "&group_policy=isolate"])
def test_groups_that_ask_for_one_class_get_their_own_amounts(given, ask, policy):
    given(a := provider("a"), provider("a0", a, VCPU=8), provider("a1", a, VCPU=8))
    assert amounts(ask(f"resources=VCPU:1&resources1=VCPU:2{policy}")) == [
        "a0 VCPU 1, a1 VCPU 2",
        "a0 VCPU 2, a1 VCPU 1",
        "a0 VCPU 3",
        "a1 VCPU 3",
    ]


def test_groups_on_one_provider_are_never_offered_more_than_is_free(given, ask):
    given(replace(provider("a", VCPU=8), used={"VCPU": 5}))
    assert amounts(ask("resources1=VCPU:2&resources2=VCPU:2&group_policy=none")) == []
    assert amounts(ask("resources1=VCPU:2&resources2=VCPU:1&group_policy=none")) == ["a VCPU 3"]


def test_every_host_is_kept_when_a_pool_alone_meets_the_unsuffixed_group(given, ask):
    pool = provider("pool", traits=[SHARES_VIA_AGGREGATE], DISK_GB=9)
    hosts = [provider("a", VCPU=1), provider("b", VCPU=1)]
    given(*(replace(each, aggregates=RACK) for each in (pool, *hosts)))
    assert amounts(ask("resources=DISK_GB:1&resources1=VCPU:1")) == [
        "a VCPU 1, pool DISK_GB 1",
        "b VCPU 1, pool DISK_GB 1",
    ]
    assert amounts(ask("resources=DISK_GB:1")) == ["pool DISK_GB 1"]


def test_resourceless_groups_obey_in_tree_and_negative_filters(given, ask):
    a, b = provider("a", traits=[AVX]), replace(provider("b", None, [AVX], VCPU=1), aggregates=RACK)
    given(a, provider("a0", a, [SSD], VCPU=1), b)
    tied = "resources_C=VCPU:1&same_subtree=_C,_T&group_policy=none"
    assert mapped(ask(f"{tied}&required_T={AVX}"), "_T") == ["a", "b"]
    assert mapped(ask(f"{tied}&required_T={AVX}&in_tree_T={a.uuid}"), "_T") == ["a"]
    assert mapped(ask(f"{tied}&required_T=!{SSD}"), "_T") == ["a", "b"]
    assert mapped(ask(f"{tied}&member_of_T=!{RACK[0]}"), "_T") == ["a", "a0"]


@pytest.mark.parametrize("version", [22, 39])
def test_the_trait_aliases(given, ask, version):
    given(provider("a", None, [AVX], VCPU=1), provider("b", None, [AVX, SSD], VCPU=1))
    assert amounts(ask(f"resources=VCPU:1&required_traits={SSD}", version)) == ["b VCPU 1"]
    both = f"resources=VCPU:1&required={AVX}&forbidden_traits={SSD}"
    assert amounts(ask(both, version)) == ["a VCPU 1"]


def test_huge_numbers_are_just_numbers(given, ask):
    given(provider("a", VCPU=Inventory(2**31 - 1, allocation_ratio=3e38)))
    assert amounts(ask(f"resources=VCPU:1&limit={'9' * 5000}")) == ["a VCPU 1"]
    assert amounts(ask(f"resources=VCPU:{'9' * 4000}")) == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("&".join(f"resources{n + 1}=VCPU:1" for n in range(129)), "129 request groups"),
        ("resources=" + ",".join(f"C{n}:1" for n in range(129)), "129 classes"),
        (
            "&".join(f"resources{n + 1}=VCPU:1" for n in range(20))
            + "".join(f"&same_subtree={n % 10 + 1},{n // 10 + 6}" for n in range(150)),
            "same_subtree rules, and the limit is 128",
        ),
        ("resources=VCPU:1&limit=x&limit=1", "limit must be a number"),
        ("&".join(f"resources{n + 1}=VCPU:1" for n in range(100)), "more than 5,000 candidates"),
    ],
    ids=["groups", "classes", "subtrees", "limit", "candidates"],
)
def test_a_request_beyond_a_limit_is_told_which(given, ask, text, cause):
    given(a := provider("a", VCPU=100), provider("a0", a, VCPU=100))
    refusal = ask(f"{text}&group_policy=none")
    assert refusal.status_code == 400
    assert cause in refusal.json()["errors"][0]["detail"]
