"""A fleet of simulated agents on one reconciler: `python -m benchmarks.fleet`.

The hosts enrol and their guests are claimed through the API. With `--seeded` the reconciler starts
on a database that has them already, and every agent uploads once before their timers begin.
All is on loopback.
"""

import argparse
import asyncio
import contextlib
import gc
import re
import statistics
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path

import httpx
import psutil
import uvloop

from benchmarks.agents import GUESTS, INTERVAL, Agent, Agents, raise_file_limit, request_as, target
from benchmarks.large_fleet import LargeServer, copy_seeded
from benchmarks.placement.client import Connection, fan_out
from benchmarks.placement.errors import require
from benchmarks.placement.loading import claim_body

SMALL_FLEET = 1000
PHASE_SECONDS = 1800
_ROUNDS = 9
_UPLOADING = 100
_FLAT = "/allocation_candidates?resources=VCPU:2,DISK_GB:10,MEMORY_MB:{}&limit={}"

Figures = dict[str, float]


def bounds(hosts: int) -> Figures:
    large = hosts > 10_000
    costs = dict.fromkeys(("claim", "flat10", "flat1000"), 2)
    return {
        "cores": 1 if large else 0.25,
        "rss-MB": 6000 if large else 750,
        "commits": 0,
        "unheard": 0,
        "released": 0,
        **({} if large else {"serving-s": 7.7, "agents-back-s": 120}),
        **costs,
    }


async def metric(server: LargeServer, name: str) -> float:
    text = (await asyncio.to_thread(server.http.get, "/metrics")).text
    return sum(map(float, re.findall(rf"(?m)^moorage_{name}(?:{{.*}})? (\S+)", text)))


async def heal(server: LargeServer) -> int:
    """How many allocations an applying run released."""
    body = {"apply": True, "maxReleases": 10**9, "graceSeconds": 0}
    answer = await asyncio.to_thread(server.http.post, "/v1/heal", json=body, timeout=PHASE_SECONDS)
    return answer.raise_for_status().content.count(b'"action":"release"')


@contextlib.asynccontextmanager
async def reporting(agents: Agents) -> AsyncIterator[None]:
    async with asyncio.TaskGroup() as group:
        task = group.create_task(agents.run())
        yield
        task.cancel()


@contextlib.contextmanager
def longest_stall(server: LargeServer, figures: Figures, name: str) -> Iterator[None]:
    """The most CPU time that the reconciler spent while one probe waited for its answer."""
    ended, waits = threading.Event(), []

    def probe() -> None:
        with httpx.Client(base_url=server.url, timeout=PHASE_SECONDS, trust_env=False) as http:
            while not ended.wait(0.1):
                before = server.cpu_seconds()
                http.get("/healthz")
                waits.append(server.cpu_seconds() - before)

    (thread := threading.Thread(target=probe)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
    figures[name] = max(waits, default=0)


async def enrol(server: LargeServer, agents: Agents) -> None:
    token = server.http.post("/v1/join-tokens", json={"uses": len(agents.all)}).json()["token"]
    for start in range(0, len(agents.all), 100):
        await asyncio.gather(*(each.enrol(token) for each in agents.all[start : start + 100]))


async def claim_guests(server: LargeServer, agents: Agents) -> None:
    async def claim(connection: Connection, agent: Agent) -> None:
        request = request_as(server.token, "POST", "/allocations", agent.host.claims())
        status, answer = await connection.send(request)
        require(status == 204, f"the claims on {agent.host.name} were refused: {answer[:300]!r}")

    await fan_out(target(server.url), agents.all, claim)


async def settle(server: LargeServer, guests: int) -> None:
    """Wait until every guest has its instance, and the writing ends."""
    async with asyncio.timeout(PHASE_SECONDS):
        commits = -1.0
        while commits != (commits := await metric(server, "commits_total")):
            await asyncio.sleep(3)
    found = await metric(server, "consumers"), await metric(server, "instances")
    require(found == (guests, guests), f"there are {found} claims and instances, not {guests}")


async def quiet_phase(server: LargeServer, agents: Agents) -> Figures:
    figures = {"commits": -await metric(server, "commits_total")}
    cpu, started = server.cpu_seconds(), time.monotonic()
    with longest_stall(server, figures, "stall-quiet-s"):
        for _ in range(4):  # As Prometheus would.
            await asyncio.sleep(INTERVAL / 4)
            commits = await metric(server, "commits_total")
        await asyncio.sleep(1)
    figures["cores"] = (server.cpu_seconds() - cpu) / (time.monotonic() - started)
    figures["commits"] += commits
    figures["unheard"] = len(agents.all) - agents.heard_since(started)
    return figures


async def restart_phase(server: LargeServer, agents: Agents) -> Figures:
    """Meanwhile heal runs with no grace period, which must release nothing."""
    killed = time.monotonic()
    server.kill()
    await asyncio.to_thread(server.start)
    figures = {"serving-s": time.monotonic() - killed, "serving-cpu-s": server.cpu_seconds()}
    agents.tally.clear()
    returning, released = asyncio.create_task(agents.reported_since(killed)), 0
    async with asyncio.timeout(PHASE_SECONDS):
        while not returning.done():
            released += await heal(server)
            await asyncio.wait([returning], timeout=15)
    back = {"agents-back-s": returning.result(), "agents-back-cpu-s": server.cpu_seconds()}
    return figures | back | {"shed": agents.tally["shed"], "released": released}


async def timed(server: LargeServer, name: str, work: Awaitable[object]) -> Figures:
    started, cpu = time.monotonic(), server.cpu_seconds() if server.process else 0.0
    await work
    return {f"{name}-s": time.monotonic() - started, f"{name}-cpu-s": server.cpu_seconds() - cpu}


async def upload(agents: Agents) -> None:
    pending = iter(agents.all)

    async def one_after_another() -> None:
        for each in pending:
            require(await each.report(), f"the report of {each.host.name} was not applied")

    await asyncio.gather(*(one_after_another() for _ in range(_UPLOADING)))


async def heal_phase(server: LargeServer) -> Figures:
    async def run() -> None:
        require(not await heal(server), "heal released a guest that runs")

    figures: Figures = {}
    with longest_stall(server, figures, "stall-heal-s"):
        figures |= await timed(server, "heal", run())
    return figures


class Customer:
    """Claims room on one host after another, and asks for candidates after each claim."""

    def __init__(self, server: LargeServer, agents: Agents) -> None:
        self._server, self._agents, self._token = server, agents.all, server.token
        self._connection = Connection(target(server.url))
        self._serial = 0

    async def costs(self) -> Figures:
        """Seconds of the reconciler's CPU for each kind of request."""
        spent = dict.fromkeys(("claim", "flat10", "flat1000"), 0.0)
        claimed = [str(uuid.uuid4()) for _ in range(60)]
        for number, consumer in enumerate(claimed):
            self._serial += 1
            host = self._agents[self._serial * 7919 % len(self._agents)].host
            body = claim_body({host.provider("numa0"): {"VCPU": 1, "MEMORY_MB": 512}})
            spent["claim"] += await self._cost("PUT", f"/allocations/{consumer}", body)
            limit = 1000 if number % 2 else 10
            spent[f"flat{limit}"] += 2 * await self._cost("GET", _FLAT.format(self._serial, limit))
        for consumer in claimed:
            await self._cost("DELETE", f"/allocations/{consumer}")
        return {kind: seconds / len(claimed) for kind, seconds in spent.items()}

    async def _cost(self, method: str, path: str, body: object = None) -> float:
        before = self._server.cpu_seconds()
        status, answer = await self._connection.send(request_as(self._token, method, path, body))
        spent = self._server.cpu_seconds() - before
        require(status < 300, f"{method} {path}: {status} {answer[:300]!r}")
        if method == "GET":
            limit = int(path.rpartition("=")[2])
            require(answer.count(b'"mappings"') == limit, f"{path} gave too few candidates")
        return spent


async def request_phase(server: LargeServer, agents: Agents, scratch: Path) -> Figures:
    """The agents have stopped, so that a reconciler's CPU time is the requests' alone."""
    small = LargeServer(scratch / "small")
    await asyncio.to_thread(copy_seeded, small.state_dir, SMALL_FLEET)
    with small:
        few = Agents(SMALL_FLEET, small.url)
        await upload(few)
        few.close()
        customers = Customer(small, few), Customer(server, agents)
        rounds = [[await each.costs() for each in customers] for _ in range(_ROUNDS)]

    def median(figure: Callable[[Figures, Figures], float]) -> float:
        return statistics.median(figure(*both) for both in rounds)

    figures = {}
    for kind in rounds[0][0]:
        figures[kind] = median(lambda few, many, kind=kind: many[kind] / few[kind])
        figures[f"{kind}-ms"] = median(lambda _, many, kind=kind: many[kind] * 1000)
    return figures


async def measure(server: LargeServer, hosts: int, seeded: bool, scratch: Path) -> Figures:
    agents, figures = Agents(hosts, server.url), {}
    print(f"{hosts} agents on {len(agents.lines)} connections, {hosts * GUESTS} guests")
    gc.freeze()
    gc.set_threshold(200_000, 100, 100)

    def note(found: Figures) -> None:
        figures.update(found)
        rss = psutil.Process(server.process.pid).memory_info().rss / 1e6
        figures["rss-MB"] = max(figures.get("rss-MB", 0), server.peak_rss_mb())
        shown = (f"{name}={each:.3f}".rstrip("0").rstrip(".") for name, each in found.items())
        print(*shown, f"(RSS {rss:.0f} MB, at most {figures['rss-MB']:.0f})", flush=True)

    note(await timed(server, "start", asyncio.to_thread(server.start)))
    if seeded:
        note(await timed(server, "upload", upload(agents)))
    else:
        await enrol(server, agents)
    began = time.monotonic()
    async with reporting(agents):
        if not seeded:
            await agents.reported_since(began)
            await claim_guests(server, agents)
        await settle(server, hosts * GUESTS)
        await agents.reported_since(began)
        note(await quiet_phase(server, agents))
        if not seeded:
            note(await restart_phase(server, agents))
            await settle(server, hosts * GUESTS)
    note(await request_phase(server, agents, scratch))
    note(await heal_phase(server))
    if seeded and hosts >= 10_000:
        server.wait_for_image()
        server.kill()
        server.process = None
        note(await timed(server, "start-from-image", asyncio.to_thread(server.start)))
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--seeded", action="store_true")
    options = parser.parse_args()
    if options.hosts < SMALL_FLEET:
        parser.error(f"--hosts must be at least {SMALL_FLEET}")
    raise_file_limit()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        server = LargeServer(Path(scratch, "large"))
        stack.callback(lambda: server.process and server.kill())
        if options.seeded:
            copy_seeded(server.state_dir, options.hosts)
        figures = uvloop.run(measure(server, options.hosts, options.seeded, Path(scratch)))
    missed = [name for name, most in bounds(options.hosts).items() if figures.get(name, 0) > most]
    print(f"MISSED {', '.join(missed)}" if missed else "every target met")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
