import asyncio
import json

import pytest
from msgspec.structs import replace

from moorage_common.errors import ApiError
from moorage_common.wire.tree import WantedInventory
from moorage_reconciler.hosts.sync import MOST_QUEUED, SyncService
from moorage_reconciler.model.errors import Throttled
from tests.support.agents import SimAgent, domain, host_tree
from tests.support.fleets import open_site
from tests.support.ledgers import MemoryStore, provider, uuid_of

pytestmark = pytest.mark.anyio


@pytest.fixture
async def site():
    async with open_site() as opened:
        yield opened


async def refusal(site, agent):
    with pytest.raises(ApiError) as caught:
        await agent.sync(site.http)
    return caught.value


async def test_a_quiet_report_writes_nothing(site):
    agent = await site.join("h1")
    before = site.providers()
    await site.report(agent.start(domain("vm")))  # What it uses without a claim is stored.
    commits = site.ledger.commits
    for state in ("running", "paused", "running"):
        await site.report(agent.start(domain("vm", state=state)))
    stored = {name: replace(each, unbooked={}) for name, each in site.providers().items()}
    assert (stored, site.ledger.commits, await site.journal()) == (before, commits, [])
    assert list(site.parts.evidence[agent.host_id].domains) == [uuid_of("vm")]


async def test_after_a_restart_old_tickets_are_void_and_only_domains_are_needed():
    store = MemoryStore()
    async with open_site(store=store) as site:
        agent = await site.join("h1")
    async with open_site(store=store) as site:
        assert not (await agent.deliver(site.http, agent.scan())).applied
        scan = agent.scan()
        digests = replace(scan, report=replace(scan.report, tree=None, domains=None))
        assert (await agent.send(site.http, digests)).need == ("domains",)
        assert (await agent.deliver(site.http, scan)).applied
        assert site.ledger.commits == 0


async def test_repeated_and_overtaken_scans_are_no_evidence(site):
    agent = await site.join("h1")
    late, of_the_old_run = agent.scan(), agent.scan()
    await site.report(agent.start(domain("vm")), host_tree("flat"))
    of_the_old_run = replace(of_the_old_run, report=replace(of_the_old_run.report, scan=99))
    agent.restart()
    await agent.get_ticket(site.http)
    newest = agent.scan()
    await agent.deliver(site.http, newest)
    seen = site.parts.evidence[agent.host_id]
    for scan in (newest, late, of_the_old_run):
        await agent.deliver(site.http, scan)
    assert site.parts.evidence[agent.host_id] is seen
    assert site.host("h1").tree.layout == "flat"


async def test_a_scan_is_only_as_young_as_its_ticket(site):
    agent = await site.join("h1")
    slow = agent.scan()
    moment = site.ledger.clock()
    await agent.deliver(site.http, slow)
    assert site.parts.evidence[agent.host_id].complete_scans_since(moment) == 0
    await site.report(agent)
    assert site.parts.evidence[agent.host_id].complete_scans_since(moment) == 1


ROOT, NODE, OTHER = host_tree().providers


@pytest.mark.parametrize(
    "providers",
    [
        (NODE, ROOT),
        (ROOT, NODE, NODE),
        (ROOT, replace(NODE, parent="nowhere")),
        (ROOT, replace(NODE, parent=None)),
        (ROOT, NODE, replace(OTHER, shared_cpus=NODE.shared_cpus)),
        (replace(ROOT, inventories={"VCPUS": WantedInventory("cpu", 1)}),),
        (replace(ROOT, inventories={"VCPU": WantedInventory("cpu", 1, reserved=2)}),),
        (ROOT, replace(NODE, key="x" * 250)),
    ],
)
async def test_a_malformed_tree_changes_nothing(site, providers):
    agent = await site.join("h1")
    commits, seen = site.ledger.commits, site.parts.evidence[agent.host_id]
    agent.tree = replace(agent.tree, providers=providers)
    assert (await refusal(site, agent)).status == 400
    assert (site.ledger.commits, site.parts.evidence[agent.host_id]) == (commits, seen)


FIRST_RELEASE_REPORT = """{
  "hostId": "0d7f6a52-3c53-4b0e-8a0e-6f6f1c0a7b11", "name": "h1", "bootId": "b", "runId": "r",
  "agentVersion": "0.1.0", "interval": 60.0, "witness": false,
  "report": {
    "scan": 1, "treeDigest": "5c1f", "domainsDigest": "77ab", "incomplete": {},
    "tree": {"layout": "flat", "providers": [{"key": "root", "kind": "root", "source": "config",
      "inventories": {"VCPU": {"source": "cpu", "total": 2}}, "sharedCpus": [0, 1]}]},
    "domains": {"domains": [{"uuid": "3054784b-0cd9-5551-81f1-0a30b4b4d685", "name": "vm",
      "state": "running", "vcpus": 1, "memory": [{"sizeMb": 64}]}]}
  }
}"""


@pytest.mark.parametrize("later_fields", [{}, {"addedLater": 1}])
async def test_agents_of_other_releases_are_accepted_whatever_their_digests(site, later_fields):
    request = json.loads(FIRST_RELEASE_REPORT)
    report = request.pop("report")
    for section in (request, report, report["tree"], report["domains"]["domains"][0]):
        section.update(later_fields)
    report["ticket"] = (await site.http.post("/v1/sync", json=request)).json()["ticket"]
    assert (await site.http.post("/v1/sync", json=request | {"report": report})).json()["applied"]
    assert site.provider("h1").unclaimed("VCPU") == 2
    quiet = report | {"scan": 2, "tree": None, "domains": None}
    assert (await site.http.post("/v1/sync", json=request | {"report": quiet})).json()["applied"]


async def test_a_tree_that_was_not_fully_understood_is_asked_for_again_after_a_restart():
    store, agent = MemoryStore(), SimAgent("h1")
    for _ in range(2):
        async with open_site(store=store) as site:
            await agent.get_ticket(site.http)
            scan = agent.scan()
            scan = replace(scan, report=replace(scan.report, tree_digest="of a later release"))
            bare = replace(scan, report=replace(scan.report, tree=None))
            assert (await agent.send(site.http, bare)).need == ("tree",)
            assert (await agent.deliver(site.http, scan)).applied


async def test_a_newer_agents_traits_are_left_out(site):
    agent = SimAgent("h1", host_tree(traits=("HW_CPU_X86_AVX2", "HW_CPU_X86_AVX9000")))
    assert "HW_CPU_X86_AVX9000" in (await site.report(agent)).problems[0]
    assert site.provider("h1").traits == {"HW_CPU_X86_AVX2"}


async def test_only_administrators_sync(site):
    site.http.headers["X-Auth-Token"] = "alice:web"
    assert (await refusal(site, SimAgent("h1"))).status == 403


async def test_a_crowd_of_first_reports_is_shed(site):
    service = SyncService(site.ledger, site.parts.evidence)
    agents = [SimAgent(f"h{n}", host_tree("flat")) for n in range(MOST_QUEUED + 1000)]
    answers = await asyncio.gather(*(a.sync(service) for a in agents), return_exceptions=True)
    waits = [each.retry_after for each in answers if isinstance(each, Throttled)]
    assert len(waits) == 1000 and sorted(set(waits)) == [2, 3, 4]
    assert agents[-1].ticket is None, "it was turned away before it scanned"
    assert (await agents[-1].sync(service)).applied


async def test_an_agent_on_a_nova_hypervisor_only_witnesses(site):
    await site.save(provider("h1.example.org", traits=["OWNER_NOVA"], VCPU=8))
    commits = site.ledger.commits
    await site.report(SimAgent("h1").start(domain("vm")))
    assert (site.ledger.commits, len(site.parts.evidence)) == (commits, 0)
    assert list(site.parts.witnesses["h1"].domains) == [uuid_of("vm")]


async def test_a_renamed_host_keeps_its_tree(site):
    agent = await site.join("h1")
    await site.claim("vm", {"h1-numa0": {"VCPU": 2}})
    root = site.provider("h1").uuid
    agent.name = "h1.example.org"
    await site.report(agent)
    assert site.provider("h1.example.org").uuid == root
    assert site.held("vm") == {"h1.example.org-numa0": {"VCPU": 2}}


async def test_a_reinstalled_host_stops_until_it_replaces_the_old_one(site):
    old = await site.join("h1")
    await site.claim("vm", {"h1-numa0": {"VCPU": 2}})
    before, new = site.providers(), SimAgent("h1", host_id=uuid_of("new"))
    refused = await refusal(site, new)
    assert refused.body.code == "NAME_CLASH"
    assert old.host_id in str(refused) and new.host_id in str(refused)
    commits = site.ledger.commits
    await refusal(site, new)
    assert site.ledger.commits == commits
    assert (await site.http.post("/v1/hosts/h1/replace")).json()["id"] == new.host_id
    await site.report(new)
    assert site.providers() == before
    assert (await site.http.get("/v1/hosts")).json()["clashes"] == []
    # The old ID's UUIDs went with the tree, and it cannot get them back under another name.
    old.name = "h2"
    await site.report(old)
    assert site.provider("h1") == before["h1"] and site.provider("h2").uuid != before["h1"].uuid


async def test_a_report_never_takes_a_provider_that_is_not_its_own(site):
    await site.save(provider("h1", VCPU=4))
    before = site.providers()
    assert (await refusal(site, SimAgent("h1"))).status == 409
    assert site.providers() == before
    assert (await site.http.delete("/v1/hosts/h1/clashes")).status_code == 204


@pytest.mark.parametrize(
    ("machines", "tree"),
    [(("a", "b"), host_tree()), ((None, None), host_tree(traits=["HW_CPU_X86_SSE"]))],
)
async def test_a_clone_stops_until_it_is_separated(site, machines, tree):
    original = await site.join("h1", machine=machines[0])
    clone = SimAgent("h2", tree, host_id=original.host_id, machine=machines[1])
    refused = await refusal(site, clone.start(domain("vm")))
    assert refused.body.code == "CLONED_ID" and "h1" in str(refused) and "h2" in str(refused)
    assert (await site.http.post("/v1/hosts/h1/separate")).status_code == 200
    for agent in (clone, original, clone):
        await site.report(agent)
    assert site.host("h1").root != site.host("h2").root
    assert not site.parts.evidence[original.host_id].domains


async def test_another_name_with_none_of_the_guests_is_a_clone_and_no_rename(site):
    original = await site.join("h1")
    await site.report(original.start(domain("vm")))
    clone = SimAgent("h2", host_id=original.host_id)
    assert (await refusal(site, clone)).body.code == "CLONED_ID"
    original.name = "h1.example.org"
    await site.report(original.start(domain("another")))
    assert site.host("h1.example.org")


async def test_a_clone_that_would_get_the_originals_builds_is_not_separated(site):
    tree = replace(host_tree(), launches=True)
    original = await site.join("h1", tree, machine="a")
    await refusal(site, SimAgent("h2", tree, host_id=original.host_id, machine="b"))
    answer = await site.http.post("/v1/hosts/h1/separate")
    assert answer.status_code == 409 and "state directory" in answer.json()["message"]


async def test_a_host_on_a_new_board_is_replaced(site):
    agent = await site.join("h1", machine="old")
    agent.machine = "new"
    await refusal(site, agent)
    await site.http.post("/v1/hosts/h1/replace")
    await site.report(agent)
    assert site.host("h1").machine == "new"


async def test_identical_clones_give_themselves_away_by_taking_turns(site):
    original = await site.join("h1")
    clone = await site.join("h2", host_id=original.host_id)
    await site.report(original)
    assert (await refusal(site, clone)).body.code == "CLONED_ID"
    assert site.host("h1") and not site.host("h2")


async def test_a_boot_that_comes_back_gives_away_a_clone_with_the_same_name(site):
    original, clone = await site.join("h1"), SimAgent("h1")
    clone.restart(reboot=True)
    await site.report(clone)
    for _ in range(2):
        original.restart()
    await site.report(original)
    assert "empty its state directory" in str(await refusal(site, clone))
