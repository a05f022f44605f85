"""10,000 agents on one reconciler: `python -m benchmarks.fleet`.

Each simulated agent enrols, keeps a connection of its own, and speaks the real sync protocol with
the real agent's timing and backoff. All of it is on loopback, and every phase is bounded in time.
"""

import argparse
import asyncio
import contextlib
import functools
import random
import re
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import msgspec
import psutil
import uvloop

from benchmarks.placement.client import Connection, fan_out, http_request
from benchmarks.placement.errors import require
from benchmarks.placement.loading import claim_body
from moorage_agent.sync import Backoff, asked_delay
from moorage_common.errors import ApiError
from moorage_common.wire.base import ErrorBody
from moorage_common.wire.enrolment import ENROL_PATH, Enrolment, hash_secret, new_secret
from moorage_common.wire.sync import SYNC_PATH, SyncRequest, SyncResponse
from moorage_reconciler.model.host import provider_uuid
from tests.support.agents import SimAgent, domain, host_tree, nic
from tests.support.server import Server

MOST_CORES, MOST_RSS_MB, MOST_RECONNECT_SECONDS = 0.25, 1200, 120
INTERVAL = 60.0
PHASE_SECONDS = 900


def target(url: str) -> SimpleNamespace:
    return SimpleNamespace(name="moorage", url=url, timeout=30)


def request_as(token: str, path: str, body: object) -> bytes:
    return http_request("POST", path, body).replace(b"admin", token.encode(), 1)


class Agent:
    def __init__(self, number: int, guests: int, url: str, tally: Counter[str]) -> None:
        devices = [nic(f"0000:{node}1:00.0", vfs=8, node=node) for node in (0, 1)]
        tree = host_tree(cpus=32, memory_mb=131072, devices=devices, rack=f"rack{number // 40}")
        self.host = SimAgent(f"host{number:05}", tree, interval=INTERVAL)
        self.host.start(*(domain(f"vm{number}-{n}", disk_gb=10) for n in range(guests)))
        self.applied_at = 0.0
        self._secret = new_secret()
        self._tally = tally
        self._connection = Connection(target(url))

    async def enrol(self, join_token: str) -> None:
        body = Enrolment(self.host.host_id, self.host.name, hash_secret(self._secret))
        await self._post(ENROL_PATH, body, join_token)

    async def sync(self, request: SyncRequest) -> SyncResponse:
        answer = await self._post(SYNC_PATH, request, self._secret)
        return msgspec.json.decode(answer, type=SyncResponse)

    async def run(self, first_delay: float) -> None:
        backoff = Backoff(0.5, 30)
        await asyncio.sleep(first_delay)
        while True:
            try:
                if (await self.host.sync(self)).applied:
                    self.applied_at = time.monotonic()
                    backoff.reset()
                    await asyncio.sleep(INTERVAL * random.uniform(0.8, 1))
                    continue
                asked = 0.0
            except ApiError as error:
                require(error.status in (429, 503), f"{self.host.name} was refused: {error}")
                self._tally["shed"] += 1
                asked = asked_delay(error)
            except (OSError, asyncio.IncompleteReadError):
                self._connection.close()
                asked = 0.0
            await asyncio.sleep(max(backoff.delay(), asked))

    async def _post(self, path: str, body: object, token: str) -> bytes:
        status, answer = await self._connection.send(request_as(token, path, body))
        if status >= 400:
            refusal = msgspec.json.decode(answer, type=ErrorBody)
            raise ApiError(status, refusal, self._connection.retry_after)
        return answer


async def claim_guests(token: str, connection: Connection, agent: Agent) -> None:
    def claim(number: int) -> dict[str, object]:
        node, root = (provider_uuid(agent.host.host_id, k) for k in (f"numa{number % 2}", "root"))
        return claim_body({node: {"VCPU": 2, "MEMORY_MB": 2048}, root: {"DISK_GB": 10}})

    claims = {uuid: claim(number) for number, uuid in enumerate(agent.host.domains)}
    status, answer = await connection.send(request_as(token, "/allocations", claims))
    require(status == 204, f"the claims on {agent.host.name} were refused: {answer[:300]!r}")


async def metric(server: Server, name: str) -> float:
    text = (await asyncio.to_thread(server.http.get, "/metrics")).text
    return sum(map(float, re.findall(rf"(?m)^moorage_{name}(?:{{.*}})? (\S+)", text)))


async def heal(server: Server) -> int:
    """How many allocations an applying run released."""
    body = {"apply": True, "maxReleases": 10**9, "graceSeconds": 0}
    answer = await asyncio.to_thread(server.http.post, "/v1/heal", json=body, timeout=PHASE_SECONDS)
    return answer.raise_for_status().content.count(b'"action":"release"')


async def reported_since(agents: list[Agent], moment: float) -> float:
    async with asyncio.timeout(PHASE_SECONDS):
        while any(each.applied_at <= moment for each in agents):
            await asyncio.sleep(0.5)
    return time.monotonic() - moment


async def settle(server: Server) -> None:
    """Wait until every guest has its instance, and the writing ends."""
    async with asyncio.timeout(PHASE_SECONDS):
        commits = -1.0
        while commits != (commits := await metric(server, "commits_total")):
            await asyncio.sleep(3)


async def quiet_phase(server: Server) -> tuple[float, float]:
    process = psutil.Process(server.process.pid)
    commits = await metric(server, "commits_total")
    cpu, started = sum(process.cpu_times()[:2]), time.monotonic()
    await asyncio.sleep(INTERVAL)
    cores = (sum(process.cpu_times()[:2]) - cpu) / (time.monotonic() - started)
    return cores, await metric(server, "commits_total") - commits


async def restart_phase(server: Server, agents: list[Agent]) -> tuple[float, float, int]:
    killed = time.monotonic()
    server.kill()
    await asyncio.to_thread(server.start)
    serving = time.monotonic() - killed
    returning, released = asyncio.create_task(reported_since(agents, killed)), 0
    while not returning.done():
        released += await heal(server)
        await asyncio.wait([returning], timeout=15)
    return serving, returning.result(), released


def peak_rss_mb(server: Server) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6


async def measure(server: Server, hosts: int, guests: int) -> list[str]:
    tally: Counter[str] = Counter()
    agents = [Agent(number, guests, server.url, tally) for number in range(hosts)]
    join_token = server.http.post("/v1/join-tokens", json={"uses": hosts}).json()["token"]
    for start in range(0, hosts, 100):
        await asyncio.gather(*(each.enrol(join_token) for each in agents[start : start + 100]))
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each.run(random.random() * INTERVAL)) for each in agents]
        await reported_since(agents, 0)
        await fan_out(target(server.url), agents, functools.partial(claim_guests, server.token))
        await settle(server)
        consumers = await metric(server, "consumers")
        require(consumers == hosts * guests, f"{consumers:.0f} guests have claims")
        cores, commits = await quiet_phase(server)
        rss = peak_rss_mb(server)
        print(f"{hosts} agents, {consumers:.0f} guests")
        print(f"while nothing changes: {cores:.3f} cores, {commits:.0f} commits")
        tally.clear()
        serving, reconnected, released = await restart_phase(server, agents)
        rss = max(rss, peak_rss_mb(server))
        released += consumers - await metric(server, "consumers")
        print(f"after SIGKILL: serving in {serving:.1f} s, every agent back in {reconnected:.0f} s")
        print(f"{tally['shed']} reports shed, {released:.0f} released, peak RSS {rss:.0f} MB")
        for task in tasks:
            task.cancel()
    checks = {
        "cpu": cores < MOST_CORES,
        "writes": commits == 0,
        "memory": rss < MOST_RSS_MB,
        "reconnect": reconnected < MOST_RECONNECT_SECONDS,
        "releases": released == 0,
    }
    return [name for name, met in checks.items() if not met]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--guests", type=int, default=20, help="on each host")
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            Server(stack.enter_context(tempfile.TemporaryDirectory()), auth="token")
        )
        missed = uvloop.run(measure(server, options.hosts, options.guests))
    print(f"MISSED {', '.join(missed)}" if missed else "every target met")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
