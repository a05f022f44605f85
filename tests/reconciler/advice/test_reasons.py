"""Each reason is told apart, with a suggestion that suits it."""

import pytest
from msgspec.structs import replace

from moorage_common.wire.capacity import CapacityQuestion
from moorage_common.wire.explain import ExplainQuestion
from moorage_reconciler.advice.service import Explainer
from moorage_reconciler.api.v1.explain import query_from
from moorage_reconciler.model.errors import Invalid
from moorage_reconciler.model.fleet import finish
from moorage_reconciler.model.provider import Inventory
from tests.support.ledgers import provider, uuid_of
from tests.support.random_fleets import fleet_of

EXPLAINER = Explainer(query_from, {}, lambda: 0.0)
RACK = uuid_of("rack")
BESIDE = (
    "resources_CPU=VCPU:{}&resources_NIC=SRIOV_NET_VF:1&same_subtree=_CPU,_NIC&group_policy=none"
)


def two_nodes():
    """Node 0 has 8 CPUs free. Node 1 has 2, more memory and the only NIC."""
    root = provider("h1", traits=["HW_CPU_X86_AVX2"], DISK_GB=Inventory(500, 0, 10, 100, 10))
    near = provider("h1-numa0", root, VCPU=8, MEMORY_MB=1024)
    far = replace(provider("h1-numa1", root, VCPU=8, MEMORY_MB=4096), used={"VCPU": 6})
    nic, gpu = provider("h1-pf", far, SRIOV_NET_VF=4), provider("h1-gpu", far, PGPU=Inventory(1, 1))
    return fleet_of([replace(root, aggregates=(RACK,)), near, far, nic, gpu])


def explained(fleet, query):
    return finish(EXPLAINER.explain(fleet, ExplainQuestion(query)))


@pytest.mark.parametrize(
    ("query", "reason", "detail", "advice"),
    [
        ("resources=VCPU:11", "too_little_free", "10 free: 1 short", "8 VCPU instead of 11"),
        ("resources=VCPU:10", "no_single_numa_node", "h1-numa1 has 2 VCPU", "8 VCPU instead"),
        ("resources=DISK_GB:200", "max_unit", "max_unit 100 on h1", "100 DISK_GB instead"),
        ("resources=DISK_GB:5", "min_unit", "min_unit 10 on h1", "10 DISK_GB instead of 5"),
        ("resources=DISK_GB:28", "step_size", "step_size 10 on h1", "30 DISK_GB instead of 28"),
        ("resources=VCPU:1,VGPU:1", "no_inventory", "no VGPU", "do without the 1 VGPU"),
        ("resources=VCPU:1,PGPU:1", "fully_reserved", "h1-gpu", "do without the 1 PGPU"),
        ("resources=VCPU:1&required=HW_CPU_X86_SGX", "missing_trait", "SGX", "do not require"),
        ("resources=VCPU:1&required=HW_CPU_X86_AVX2", "missing_trait", "on h1", "root_required"),
        ("resources=VCPU:1&root_required=!HW_CPU_X86_AVX2", "forbidden_trait", "AVX2", "forbid"),
        (f"resources=VCPU:1&member_of={uuid_of('x')}", "missing_aggregate", "not in", "require"),
        (f"resources=VCPU:1&member_of=!{RACK}", "forbidden_aggregate", RACK, "do not forbid"),
        ("resources1=VCPU:4,MEMORY_MB:2048", "no_single_numa_node", "no single NUMA", "split it"),
        (BESIDE.format(4), "no_device_beside_cpus", "h1-pf has 4", "drop same_subtree"),
        (
            "resources1=SRIOV_NET_VF:1&resources2=SRIOV_NET_VF:1&group_policy=isolate",
            "isolation",
            "too few providers",
            "group_policy=none",
        ),
    ],
)
def test_a_reason_has_its_own_words(query, reason, detail, advice):
    answer = explained(two_nodes(), query)
    assert not answer.fits
    assert [(step.reason, step.removed, step.left) for step in answer.funnel] == [(reason, 1, 0)]
    assert detail in answer.nearest_misses[0].lacks[0].text
    assert advice in answer.suggestions[0].text
    assert explained(two_nodes(), answer.suggestions[0].query).fits


@pytest.mark.parametrize("order", [1, -1])
def test_the_verdict_names_what_stopped_the_hosts_that_came_nearest(order):
    split = provider("split")
    nodes = [provider(f"split-numa{n}", split, VCPU=8) for n in range(2)]
    hosts = [[split, *nodes], [provider("small", VCPU=4)]][::order]
    answer = explained(fleet_of(hosts[0] + hosts[1]), "resources=VCPU:12")
    assert [step.reason for step in answer.funnel] == ["too_little_free", "no_single_numa_node"]
    assert "no single NUMA node" in answer.verdict


def test_the_nearest_miss_comes_first_and_lists_all_that_it_lacks():
    sizes = {"far": (1, 1), "near": (7, 8), "middling": (4, 8), "both": (7, 7)}
    fleet = fleet_of([provider(name, VCPU=n, MEMORY_MB=mb) for name, (n, mb) in sizes.items()])
    answer = explained(fleet, "resources=VCPU:8,MEMORY_MB:8")
    misses = [(miss.host, len(miss.lacks)) for miss in answer.nearest_misses]
    assert misses == [("near", 1), ("middling", 1), ("both", 2), ("far", 2)]
    assert answer.suggestions[0].query == "resources=VCPU:7,MEMORY_MB:8"


def test_a_miss_says_how_much_is_in_one_piece_and_equal_pieces_rank_by_total():
    hosts = {"a": (8, 1), "b": (8, 7), "c": (8, 4)}
    roots = [provider(name) for name in hosts]
    nodes = [
        provider(f"{root.name}-numa{n}", root, VCPU=size)
        for root in roots
        for n, size in enumerate(hosts[root.name])
    ]
    misses = explained(fleet_of(roots + nodes), "resources=VCPU:16").nearest_misses
    assert [each.host for each in misses] == ["b", "c", "a"]
    assert "1 short, and at most 8 on one" in misses[0].lacks[0].text


def test_a_misspelt_parameter_suggests_the_right_one():
    with pytest.raises(Invalid, match="did you mean 'resources'"):
        explained(two_nodes(), "resource=VCPU:1")


def test_several_changes_are_suggested_together_when_no_one_is_enough():
    answer = explained(
        fleet_of([provider("h1", VCPU=4, MEMORY_MB=8)]), "resources=VCPU:5,MEMORY_MB:9"
    )
    assert [each.query for each in answer.suggestions] == ["resources=VCPU:4,MEMORY_MB:8"]


@pytest.mark.parametrize(
    ("query", "meant"),
    [
        ("resources=VCPUS:1", "VCPU"),
        ("resources=memory_mib:1", "MEMORY_MB"),
        ("resources=VCPU:1&root_required=HW_CPU_X86_AXV2", "HW_CPU_X86_AVX2"),
        ("resources=VCPU:1&root_required=AVX2", "HW_CPU_X86_AVX2"),
        ("resources=VCPU:99&required=!STORAGE_DISK_SDD", "STORAGE_DISK_"),
    ],
)
def test_a_misspelt_name_suggests_the_right_one(query, meant):
    answer = explained(two_nodes(), query)
    assert not answer.fits
    assert f"did you mean {meant}" in answer.verdict
    assert explained(two_nodes(), answer.suggestions[0].query).fits
    with pytest.raises(Invalid, match=f"did you mean {meant}"):
        finish(EXPLAINER.capacity(two_nodes(), CapacityQuestion(query)))


def test_an_empty_fleet_is_said_to_be_empty():
    assert "no hosts" in explained(fleet_of([]), "resources=VCPU:1").verdict
    assert finish(EXPLAINER.capacity(fleet_of([]), CapacityQuestion("resources=VCPU:1"))).fits == 0


@pytest.mark.parametrize(
    ("query", "fits", "first_out", "stranded"),
    [
        ("resources=VCPU:1,MEMORY_MB:1024", 5, "MEMORY_MB", {}),
        ("resources=VCPU:5", 1, "VCPU", {"numa": 1}),
        ("resources1=VCPU:2,MEMORY_MB:1024", 2, "VCPU", {"numa": 3}),
        (BESIDE.format(2), 1, "SRIOV_NET_VF", {"device": 3}),
    ],
)
def test_capacity_says_what_runs_out_and_what_is_stranded(query, fits, first_out, stranded):
    answer = finish(EXPLAINER.capacity(two_nodes(), CapacityQuestion(query)))
    assert (answer.fits, answer.runs_out_first) == (fits, first_out)
    assert {each.cause: each.guests for each in answer.stranded} == stranded


def test_a_fleet_of_one_full_host_is_said_in_the_singular():
    answer = finish(EXPLAINER.capacity(two_nodes(), CapacityQuestion("resources=VCPU:11")))
    assert answer.verdict == "No more fit, on the only host."


@pytest.mark.parametrize(
    ("query", "advice"),
    [
        ("resources=VCPU:512", "ask for 64 VCPU instead of 512, as 2 groups of 32"),
        ("resources=VCPU:65,MEMORY_MB:1024", "ask for 64 VCPU instead of 65, as 2 groups of 32"),
        ("resources=VCPU:64", "split it into 2 groups of 32 VCPU"),
        ("resources=PGPU:2", "ask for PGPU:1 in each of 2 groups"),
        ("resources=VCPU:4,PGPU:5", "ask for 2 PGPU instead of 5, as 2 groups of 1"),
    ],
)
def test_the_first_advice_is_the_most_that_would_fit_split_if_need_be(query, advice):
    root = provider("h1")
    nodes = [provider(f"h1-numa{n}", root, VCPU=32, MEMORY_MB=4096) for n in range(2)]
    fleet = fleet_of([root, *nodes, *(provider(f"{e.name}-gpu", e, PGPU=1) for e in nodes)])
    first = explained(fleet, query).suggestions[0]
    assert first.text.startswith(advice)
    assert explained(fleet, first.query).fits
