"""`/v1/attention`."""

import asyncio

import pytest
from msgspec.structs import replace

from moorage_reconciler.advice.watch import Watch
from moorage_reconciler.app.parts import working
from tests.support.agents import domain, host_tree
from tests.support.fleets import open_site
from tests.support.ledgers import uuid_of

pytestmark = pytest.mark.anyio


async def attention(site, **query):
    """The names under each kind that has any, once all is worked out as of now."""
    site.ledger.clock.advance(100)
    query["again"] = True
    for _ in range(500):
        answer = (await site.http.get("/v1/attention", params=query)).raise_for_status().json()
        if all(e["total"] is not None and e["ageSeconds"] < 99 for e in answer["concerns"]):
            kinds = (each for each in answer["concerns"] if each["total"])
            return {e["kind"]: sorted(c["name"] for c in e["first"]) for e in kinds}, answer
        await asyncio.sleep(0.01)
    raise AssertionError(answer)


async def test_it_names_each_concern_and_narrows_to_a_host_or_a_guest():
    async with open_site() as site, working(site.parts.workers):
        await site.join("quiet", interval=1)
        site.ledger.clock.advance(3600)
        busy = await site.join("busy", interval=3600)
        await site.join("odd", replace(host_tree(), cannot_build="no KVM"), interval=3600)
        await site.http.patch("/v1/hosts/odd", json={"disabled": True, "disabledReason": "a fan"})
        await site.report(busy.start(domain("held")))
        run = (await site.http.post("/v1/heal", json={"apply": True})).json()["run"]
        await site.http.post(f"/v1/heal/runs/{run}/undo", json={"apply": True})
        await site.report(busy.start(domain("new")))

        names, answer = await attention(site, byHost=True)
        assert names == {
            "drift": ["held", "new"],
            "unchecked": ["quiet"],
            "silent": ["quiet"],
            "cannot_build": ["odd"],
            "hold": ["held"],
            "disabled": ["odd"],
            "loss": ["busy"],
        }
        texts = {e["kind"]: e["first"][0]["text"] for e in answer["concerns"] if e["total"]}
        assert (texts["cannot_build"], texts["disabled"]) == ("no KVM", "a fan")
        assert (answer["hosts"], answer["byHost"]) == (3, {"busy": ["drift", "hold"]})

        assert set((await attention(site, host=" ODD "))[0]) == {"cannot_build", "disabled"}
        assert (await attention(site, guest=uuid_of("new")))[0] == {"drift": ["new"]}
        drift = (await attention(site, limit=1))[1]["concerns"][0]
        assert (drift["total"], len(drift["first"])) == (2, 1)
        assert (await site.http.get("/v1/attention?host=nowhere")).status_code == 404


async def test_a_loss_that_strands_a_guest_is_a_concern():
    async with open_site() as site, working(site.parts.workers):
        await site.report((await site.join("only", interval=3600)).start(domain("vm")))
        await site.http.post("/v1/heal", json={"apply": True})
        names, answer = await attention(site)
    assert names == {"loss": ["only"]}
    assert "would have nowhere to go" in answer["concerns"][-1]["first"][0]["text"]


async def test_a_slow_answer_is_shared_and_kept_and_is_unknown_until_it_comes(monkeypatch):
    monkeypatch.setattr("moorage_reconciler.advice.watch._ASKER_WAITS_SECONDS", 0.01)
    now, asked, go = [0.0], [], asyncio.Event()

    async def find():
        asked.append(now[0])
        await go.wait()
        now[0] += 2
        return len(asked)

    watch = Watch(lambda: now[0], find, lambda took: 50 * took)
    worker = asyncio.create_task(watch.work())
    assert await asyncio.gather(watch.latest(), watch.latest()) == [None, None]
    go.set()
    await asyncio.sleep(0)
    now[0] = 101
    assert await watch.latest() == (1, 101)
    assert await watch.latest(again=True) == (2, 2)
    now[0] = 203
    assert await watch.latest() == (3, 2)
    assert asked == [0, 101, 203]

    go.clear()
    for _ in range(3):  # The later ones come after changes that the look under way has missed.
        assert (await watch.latest(again=True))[0] == 3
    go.set()
    await asyncio.sleep(0)
    assert await watch.latest() == (5, 2)
    worker.cancel()
