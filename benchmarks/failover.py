"""How long a failover takes.

python -m benchmarks.failover [--hosts 10000] [--database postgres|mariadb|galera] [--agents]
"""

import argparse
import asyncio
import contextlib
import itertools
import signal
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import uvloop

from benchmarks.agents import GUESTS, Agents, SimHost, raise_file_limit, request_as, target
from benchmarks.large_fleet import LargeServer, seed
from benchmarks.placement.client import Connection
from benchmarks.placement.errors import require
from benchmarks.placement.loading import claim_body
from moorage_reconciler.store.location import Location
from tests.support.mariadb import Mariadb, galera
from tests.support.postgres import Postgres

MOST_SECONDS = {signal.SIGKILL: 3, signal.SIGSTOP: 8, signal.SIGTERM: 3}
CANDIDATES = "/allocation_candidates?resources=VCPU:2,MEMORY_MB:2048&limit=10"
_RETRY_SECONDS = 0.01


@contextlib.contextmanager
def database_of(kind: str) -> Iterator[list[str]]:
    """A URL for each of two reconcilers."""
    if kind == "galera":
        with galera() as nodes:
            name = nodes[0].new_database().rpartition("/")[2]
            yield [each.url(name) for each in nodes[:2]]
    else:
        with {"postgres": Postgres, "mariadb": Mariadb}[kind]() as server:
            yield [server.new_database()] * 2


class Client:
    def __init__(self, server: LargeServer, token: str) -> None:
        self._connection, self._token = Connection(target(server.url)), token

    async def status(self, method: str, path: str, body: object = None) -> int:
        try:
            return (await self._connection.send(request_as(self._token, method, path, body)))[0]
        except OSError:
            return 0

    async def until(self, status: int, method: str, path: str, body: object = None) -> None:
        async with asyncio.timeout(LargeServer.start_seconds):
            while await self.status(method, path, body) != status:
                await asyncio.sleep(_RETRY_SECONDS)

    async def claim(self, host: int) -> str | None:
        """The consumer's path, if it was granted."""
        path = f"/allocations/{uuid.uuid4()}"
        body = claim_body({SimHost(host).provider("numa0"): {"MEMORY_MB": 1}})
        return path if await self.status("PUT", path, body) == 204 else None


def busy_seconds(server: LargeServer) -> float:
    """How long its event loop has run, or has waited for a core."""
    return (
        sum(map(int, Path(f"/proc/{server.process.pid}/schedstat").read_text().split()[:2])) / 1e9
    )


async def settled(*servers: LargeServer) -> None:
    """Wait until they have built their indexes, which keeps them busy."""
    busy = [float("-inf")] * len(servers)
    while True:
        before, busy = busy, list(map(busy_seconds, servers))
        if all(now - then < 0.5 for then, now in zip(before, busy, strict=True)):
            return
        await asyncio.sleep(1)


async def fail_over(
    active: LargeServer, standby: LargeServer, fault: signal.Signals, token: str, hosts: int
) -> tuple[float, float]:
    """Seconds to the new active one's first claim, and then for its first candidates."""
    granted: list[str] = []

    async def keep_claiming() -> None:
        client = Client(active, token)
        for number in itertools.count():
            granted.extend(filter(None, [await client.claim(number % hosts)]))
            await asyncio.sleep(_RETRY_SECONDS / 2)

    claiming, client = asyncio.create_task(keep_claiming()), Client(standby, token)
    while len(granted) < 100:
        await asyncio.sleep(_RETRY_SECONDS)
    require(await client.status("GET", "/readyz") == 503, "the standby is active already")
    began = time.perf_counter()
    active.process.send_signal(fault)
    await client.until(200, "GET", "/readyz")
    require(await client.claim(0), "the new active one refused a claim")
    claimed = time.perf_counter()
    require(await client.status("GET", CANDIDATES) == 200, "there were no candidates")
    searched = time.perf_counter()
    claiming.cancel()
    for path in granted:
        require(await client.status("DELETE", path) == 204, f"{path} was granted, and is lost")
    return claimed - began, searched - claimed


async def failovers(servers: list[LargeServer], arguments: argparse.Namespace) -> bool:
    active, standby = servers
    token, met = active.token, True
    if arguments.agents:
        agents, began = Agents(arguments.hosts, active.url, standby.url), time.monotonic()
        reporting = asyncio.create_task(agents.run())
        await agents.reported_since(began)
    print("| Signal | First claim, median | Longest | Then the first candidates |")
    print("| --- | --- | --- | --- |")
    for fault, most in MOST_SECONDS.items():
        times = []
        for _ in range(arguments.rounds):
            await settled(standby)
            times.append(await fail_over(active, standby, fault, token, arguments.hosts))
            if fault == signal.SIGSTOP:
                active.process.send_signal(signal.SIGCONT)
                await Client(active, token).until(200, "GET", CANDIDATES)
            else:
                await asyncio.to_thread(active.process.wait)
                await asyncio.to_thread(active.start)
            active, standby = standby, active
        claims, searches = zip(*times, strict=True)
        median = statistics.median(claims)
        met &= max(claims) <= most
        print(
            f"| {fault.name} | {median:.2f} s | {max(claims):.2f} s "
            f"| {1000 * statistics.median(searches):.0f} ms |",
            flush=True,
        )
    if arguments.agents:
        reporting.cancel()
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--database", choices=("postgres", "mariadb", "galera"), default="postgres")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--agents", action="store_true", help="let every host's agent report")
    arguments = parser.parse_args()
    raise_file_limit()
    with contextlib.ExitStack() as stack:
        urls = stack.enter_context(database_of(arguments.database))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        seed(Location.parse(urls[0], scratch), arguments.hosts)
        servers = [
            stack.enter_context(LargeServer(scratch / str(number), "--database", url))
            for number, url in enumerate(urls)
        ]
        print(
            f"{arguments.hosts:,} hosts, {GUESTS * arguments.hosts:,} guests, {arguments.database}"
        )
        met = uvloop.run(failovers(servers, arguments))
    print("every target met" if met else "MISSED a target")
    return not met


if __name__ == "__main__":
    sys.exit(main())
