"""Agents report through a standby. What one term knew of them proves nothing in the next."""

import asyncio
import contextlib
import re
import signal
import time

import httpx
import pytest
from msgspec.json import encode
from msgspec.structs import replace

from moorage_common.wire.builds import BUILDS_PATH, BuildsRequest
from moorage_reconciler.model.evidence import patience_with
from tests.support.agents import SimAgent, host_tree
from tests.support.claims import claim, holders
from tests.support.evacuating import fence_script
from tests.support.healing import outline
from tests.support.server import Server
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


@contextlib.asynccontextmanager
async def pair(directory, database, config=""):
    """The active reconciler, a standby, and agents' client of each."""
    options = ("--database", database.new_database())
    async with contextlib.AsyncExitStack() as stack:
        servers = [
            stack.enter_context(Server(directory / name, *options, config=f"drain = 0\n{config}"))
            for name in "ab"
        ]
        until(lambda: servers[1].http.get("/servingz").is_success, "the standby to serve")
        clients = [
            httpx.AsyncClient(base_url=it.url, headers=it.http.headers, timeout=60, trust_env=False)
            for it in servers
        ]
        yield *servers, *[await stack.enter_async_context(each) for each in clients]


def heal(server, apply=True):
    body = {"apply": apply, "graceSeconds": 0}
    return outline(server.http.post("/v1/heal", json=body).raise_for_status().json())


async def test_a_release_needs_two_scans_that_began_in_this_term(tmp_path, database_server):
    async with pair(tmp_path, database_server) as (first, second, to_first, to_second):
        agent = SimAgent("h1", host_tree("flat"))
        assert (await agent.sync(to_second)).applied
        (host,) = second.http.get("/resource_providers").json()["resource_providers"]
        orphan, _ = claim(second.http, host["uuid"], VCPU=1)
        for _ in range(2):
            await agent.sync(to_second)
        assert heal(second, apply=False) == [("orphaned", "release")]
        late = [agent.scan() for _ in range(2)]

        async def nothing_is_released(server, through):
            assert ("orphaned", "release") not in heal(server)
            for scan in late:
                assert not (await agent.deliver(through, scan)).applied
            assert ("orphaned", "release") not in heal(server)
            await agent.sync(through)
            assert heal(server) == [("orphaned", "keep")]
            assert orphan in holders(server.http, host["uuid"])

        first.process.send_signal(signal.SIGSTOP)
        try:
            until(lambda: second.http.get("/readyz").is_success, "the standby to take over")
        finally:
            first.process.send_signal(signal.SIGCONT)
        until(lambda: first.http.get("/servingz").text == "standby\n", "the first to stand by")
        await nothing_is_released(first, to_first)

        second.kill()  # The first process issued those tickets, and has seen two scans.
        until(lambda: first.http.get("/readyz").is_success, "the first to take over again")
        await nothing_is_released(first, to_first)
        await agent.sync(to_first)
        assert heal(first) == [("orphaned", "release")]


async def test_silence_counts_from_the_takeover(tmp_path, database_server):
    config = '[launch]\nagent_wait = "1s"\n[evacuation]\nautomatic = true\nafter = "1s"\n'
    config += f'[evacuation.fence.dying]\nagent = "{fence_script(tmp_path)}"\n'
    dying, living = (SimAgent(name, interval=1.0) for name in ("dying", "living"))
    patience = patience_with(1.0)

    def due_for_fencing():
        """Having no guests, they are only named in the log."""
        logs = first.log.read_text() + second.log.read_text()
        return re.findall(r"a silent host is not fenced.* host=(\w+)", logs)

    async def report(seconds, *agents):
        end = time.monotonic() + seconds
        while time.monotonic() < end and not due_for_fencing():
            for agent in agents:
                await agent.sync(through)
            await asyncio.sleep(0.5)

    async with pair(tmp_path, database_server, config) as (first, second, _, through):
        # By then the standby is older than a silence, and has itself heard no host.
        await report(patience / 2 + 3, dying, living)
        await report(patience / 2, living)
        killed_at = time.monotonic()
        first.kill()
        await asyncio.sleep(0.2)
        await report(120, living)
        assert due_for_fencing() == ["dying"]
        assert time.monotonic() - killed_at > patience


@pytest.mark.parametrize("stopped", ["active", "standby"])
async def test_a_wait_for_orders_is_answered_when_either_stops(tmp_path, postgres, stopped):
    async with pair(tmp_path, postgres) as (first, second, _, through):
        await (agent := SimAgent("h1")).sync(through)
        asked = BuildsRequest(agent.host_id)
        known = (await through.post(BUILDS_PATH, content=encode(asked))).json()["version"]
        waiting = encode(replace(asked, known=known, wait=100))
        poll = asyncio.create_task(through.post(BUILDS_PATH, content=waiting))
        assert not (await asyncio.wait([poll], timeout=2))[0]
        (first if stopped == "active" else second).process.terminate()
        assert (await poll).json()["version"] == known
