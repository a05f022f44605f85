"""Between two pauses, a fleet several times as large takes no more work."""

import contextlib
import tracemalloc

import pytest
from msgspec.structs import replace

from moorage_common.wire.enrolment import NewJoinToken
from moorage_common.wire.move_plans import LossesQuestion
from moorage_reconciler.access.enrolment import add_join_token
from moorage_reconciler.advice.planner import MovePlanner
from moorage_reconciler.advice.plans import losses
from moorage_reconciler.instances import tracker
from moorage_reconciler.instances.evacuation.automatic import SilenceWatch
from moorage_reconciler.instances.orders import open_orders
from moorage_reconciler.instances.scheduler import Scheduler
from moorage_reconciler.instances.spare_ranking import SpareRanking
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.model import lookup, steps
from moorage_reconciler.model.errors import NotFound
from moorage_reconciler.model.evidence import Evidence, HostEvidence
from moorage_reconciler.model.fleet import Fleet, finish
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.instance import IN_SERVICE, INSTANCES, InService, Instance
from moorage_reconciler.model.provider import PROVIDERS
from moorage_reconciler.model.tables import TABLES
from moorage_reconciler.model.token import TOKENS, Token
from moorage_reconciler.scheduling import prospects
from moorage_reconciler.scheduling.ranking import Ranking
from moorage_reconciler.search.index import index_of
from tests.support.agents import domain
from tests.support.ledgers import uuid_of
from tests.support.moving_site import MovingSite
from tests.support.work import counting_calls

pytestmark = pytest.mark.anyio


@contextlib.asynccontextmanager
async def site_with(hosts):
    """One host has a launch under way. The others are copies of it that have reported."""
    async with MovingSite(cpu_model="zone") as site:
        first = await site.host("h", {"cpu": "new"}, zone="a", layout="flat", nodes=1)
        await site.create()
        fleet, evidence = site.parts.ledger.fleet, site.parts.evidence
        model = fleet.get(HOSTS, first.host_id)
        root = replace(fleet.get(PROVIDERS, model.root), used={})
        for name in (f"h{n}" for n in range(hosts)):
            id, keys = uuid_of(name), {"root": uuid_of(name)}
            added = {
                PROVIDERS: replace(root, uuid=id, root=id, name=name),
                HOSTS: replace(model, id=id, root=id, name=name, providers=keys),
                IN_SERVICE: InService(id),
                INSTANCES: Instance(uuid_of(f"vm-{name}"), "web", f"vm-{name}", "ERROR"),
                TOKENS: Token(name, name, name, None, "host", frozenset(["host"]), 0.0, host_id=id),
            }
            fleet.apply({table: {table.key(each): each} for table, each in added.items()})
            evidence[id] = evidence[model.id]
        await site.tracker.catch_up()
        finish(fleet.build_indexes())
        finish(index_of(fleet).snapshot())
        yield site, fleet, model.id


def longest(work):
    calls = []
    while True:
        with counting_calls() as step:
            is_over = next(work, True)
        calls.append(step.calls)
        if is_over:
            return max(calls)


def at_once(work, *arguments):
    work(*arguments)
    yield


async def costs(hosts):
    async with site_with(hosts) as (site, fleet, host):
        ledger, evidence, config = site.parts.ledger, site.parts.evidence, site.config.launch
        now, of_a_guest = site.clock(), site.tracker.evidence(fleet, "")
        assert open_orders(fleet, evidence, config, host, now)[0].guest.cpus == ("new",)
        assert of_a_guest.awaits_agents(now) and not of_a_guest.awaits_lists(now)
        planner, draft = MovePlanner(None, evidence, site.clock), Draft(fleet, now)
        found = {
            "orders": at_once(open_orders, fleet, evidence, config, host, now),
            "waiting for lists": at_once(of_a_guest.awaits_lists, now),
            "a join token": at_once(add_join_token, draft, NewJoinToken(), "secret"),
            "a guest's name": lookup.guest_uuid(fleet, evidence, "VM-h7"),
            "a scrape's losses": planner.losses(fleet, LossesQuestion()),
            "silence": SilenceWatch().due(of_a_guest, 60, 1, now),
        }
        found = {name: longest(work) for name, work in found.items()}
        site.clock.advance(31)
        found["a tick"] = longest(at_once(site.tracker.tick))
        found["a retired host"] = longest(at_once(fleet.apply, {HOSTS: {uuid_of("h1"): None}}))
        term = Tracker(ledger, Evidence(), lambda: config)
        with counting_calls() as first_launch:
            await term.update_hosts()
        return found | {"a term's first launch": first_launch.calls}


async def test_nothing_passes_over_the_fleet_without_pausing(monkeypatch):
    monkeypatch.setattr(steps, "_ITEMS_PER_STEP", 50)
    monkeypatch.setattr(lookup, "_GUESTS_PER_STEP", 50)
    monkeypatch.setattr(tracker, "_HOSTS_IN_A_TICK", 50)
    monkeypatch.setattr(losses, "_HOSTS_BETWEEN_PAUSES", 50)
    small, large = await costs(200), await costs(1000)
    assert {name: (small[name], n) for name, n in large.items() if n > 1.3 * small[name]} == {}


async def longest_write_of_a_refusal(hosts, monkeypatch):
    calls, attempt = [], Draft.attempt

    def counted(draft, decide):
        with counting_calls() as write:
            result = attempt(draft, decide)
        calls.append(write.calls)
        return result

    async with site_with(hosts) as (site, fleet, _):
        await site.flavor("vast", vcpus=999)
        await site.create()
        with monkeypatch.context() as patch:
            patch.setattr(Draft, "attempt", counted)
            made = [await site.create(flavor="vast") for _ in range(2)]
        for each in made:
            assert fleet.get(INSTANCES, each["id"]).fault.detail.startswith(
                f"{hosts + 1} ruled out"
            )
    return max(calls)


async def test_a_launch_that_fits_nowhere_is_refused_in_short_writes(monkeypatch):
    monkeypatch.setattr(prospects, "_MOST_SORTED_IN_A_WALK", 50)
    small, large = [await longest_write_of_a_refusal(n, monkeypatch) for n in (200, 1000)]
    assert large < 1.3 * small


async def test_every_silent_host_leaves_service_though_a_tick_looks_at_few(monkeypatch):
    monkeypatch.setattr(tracker, "_HOSTS_IN_A_TICK", 4)
    async with site_with(10) as (site, fleet, _):
        await site.build("h")
        site.clock.advance(3600)
        left = []
        for _ in range(3):
            site.tracker.tick()
            await site.tracker.catch_up()
            left.append(fleet.count(IN_SERVICE))
        assert left == [7, 3, 0]


async def test_a_term_takes_over_the_ranking_that_a_standby_kept_up():
    async with site_with(20) as (site, fleet, _):
        weights = site.config.launch.signed_weights
        spare, full = SpareRanking(lambda: weights), fleet.get(PROVIDERS, uuid_of("h0"))
        finish(spare.refresh(fleet))
        fleet.apply({PROVIDERS: {full.uuid: replace(full, used={"VCPU": 9})}})
        await site.create()
        with spare.given_to_a_term() as ranking:
            before = set(ranking.best_first)
            best_first = finish(Scheduler(site.tracker, ranking).hosts_best_first())
            assert len(set(ranking.best_first) - before) == 2
        finish((afresh := Ranking(fleet, weights)).refresh(fleet))
        assert best_first == [each.host for each in afresh.best_first]
        with spare.given_to_a_term() as again:
            assert again is None


def test_a_snapshot_of_the_evidence_copies_nothing():
    evidence = Evidence()
    evidence.update((str(n), HostEvidence()) for n in range(5000))
    tracemalloc.start()
    snapshot, (_, most_bytes) = evidence.snapshot(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(snapshot) == 5000 and most_bytes < 10_000


def test_a_misspelt_guest_gets_a_suggestion_among_very_many_like_names(monkeypatch):
    monkeypatch.setattr(lookup, "_MOST_SUGGESTED_FROM", 20)
    domains = {str(n): domain(f"vm-{n:03}-web") for n in range(500)}
    evidence = {"h": HostEvidence(domains=domains)}
    with pytest.raises(NotFound, match="did you mean 'vm-432-web'"):
        finish(lookup.guest_uuid(Fleet(TABLES), evidence, "vm-432-wbe"))
