"""One round of each workload on one server."""

from __future__ import annotations

import contextlib
import itertools
import random
import statistics
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field

import msgspec

from benchmarks.placement.checks import check_answer
from benchmarks.placement.client import CLIENTS, Connection, fan_out, http_request
from benchmarks.placement.errors import BenchError, require
from benchmarks.placement.fleet import Allocation, Fleet
from benchmarks.placement.loading import claim_body
from benchmarks.placement.queries import QUERIES, Query
from benchmarks.placement.servers import Server

MAX_CLAIMS_PER_ROUND = 20_000
MAX_QUERIES_PER_ROUND = 200
WORKLOADS = [*QUERIES, "claims", "hotspot", "rss"]
# Upstream needs many seconds per pigeonhole request on a large fleet, so that one is opt-in.
DEFAULT_WORKLOADS = [name for name in WORKLOADS if name != "pigeonhole"]


@dataclass
class Tally:
    """What one server did in one workload."""

    seconds: list[float] = field(default_factory=list)  # per operation, one entry per round
    cpu: float = 0.0
    operations: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    detail: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def cpu_each(self) -> float:
        return self.cpu / self.operations


def encode_floor(body: bytes) -> float:
    """Seconds msgspec needs merely to encode this answer from ready-made dicts."""
    document = msgspec.json.decode(body)
    timings = []
    for _ in range(9):
        started = time.perf_counter()
        msgspec.json.encode(document)
        timings.append(time.perf_counter() - started)
    return min(timings)


async def query_round(
    server: Server, fleet: Fleet, query: Query, duration: float, tally: Tally
) -> None:
    expected = query.expected_count(fleet)
    require(expected or not query.satisfiable, "this fleet has no candidates; raise --hosts")
    timings: list[float] = []
    replies: list[tuple[Query, bytes]] = []
    cpu = server.cpu_seconds()
    with contextlib.closing(Connection(server)) as connection:
        while not timings or (sum(timings) < duration and len(timings) < MAX_QUERIES_PER_ROUND):
            tally.counts["serial"] += 1
            variant = query.variant(tally.counts["serial"])
            request = http_request("GET", variant.path)
            started = time.perf_counter()
            status, body = await connection.send(request)
            timings.append(time.perf_counter() - started)
            require(status == 200, f"status {status}: {body[:300]!r}")
            require(
                body.count(b'"mappings"') == expected, f"expected {expected} candidates every time"
            )
            replies[1:] = [(variant, body)]  # The first and the last are checked in full.
    tally.cpu += server.cpu_seconds() - cpu
    tally.operations += len(timings)
    tally.seconds.append(statistics.median(timings))
    hosts = min(check_answer(fleet, variant, expected, body) for variant, body in replies)
    tally.counts["hosts"] = hosts
    tally.detail = (
        f"{expected} candidates on {hosts} hosts, {len(body):,} bytes, "
        f"encode floor {encode_floor(body) * 1e3:.2f} ms"
    )


def claim_request(allocation: Allocation) -> tuple[str, bytes]:
    consumer = str(uuid.uuid4())
    return consumer, http_request("PUT", f"/allocations/{consumer}", claim_body(allocation))


async def audit_and_release(server: Server, fleet: Fleet, granted: dict[str, Allocation]) -> None:
    """Check that usage is the fleet's plus exactly the granted claims, then undo them."""
    added: dict[str, Counter[str]] = {}
    for allocation in granted.values():
        for key, amounts in allocation.items():
            added.setdefault(key, Counter()).update(amounts)

    async def audit(connection: Connection, key: str) -> None:
        provider = fleet.providers[key]
        usages = (await connection.call("GET", f"/resource_providers/{key}/usages"))["usages"]
        truth = {r: provider.used[r] + added[key][r] for r in provider.capacity}
        require(usages == truth, f"usage of {provider.name} is {usages}, expected {truth}")

    # The server's own books are read back for a sample of the providers touched.
    await fan_out(server, random.sample(sorted(added), min(len(added), 50)), audit)
    await fan_out(server, granted, lambda c, key: c.call("DELETE", f"/allocations/{key}"))


async def claims_round(server: Server, fleet: Fleet, duration: float, tally: Tally) -> None:
    # Only claims that all fit together are planned, so every 409 is spurious.
    rng = random.Random(len(tally.seconds))
    slots = [
        (numa, host.root)
        for host in fleet.hosts
        for numa in host.numas
        for _ in range(numa.free("VCPU"))
    ]
    plan = []
    for numa, root in rng.sample(slots, min(len(slots), MAX_CLAIMS_PER_ROUND)):
        allocation = {numa.uuid: {"VCPU": 1, "MEMORY_MB": 2048}, root.uuid: {"DISK_GB": 8}}
        plan.append((*claim_request(allocation), allocation))
    granted: dict[str, Allocation] = {}

    async def claim(connection: Connection, item: tuple[str, bytes, Allocation]) -> None:
        status, body = await connection.send(item[1])
        if status == 204:
            granted[item[0]] = item[2]
        else:
            require(status == 409, f"status {status}: {body[:300]!r}")
            tally.counts["spurious"] += 1

    cpu, started = server.cpu_seconds(), time.perf_counter()
    timely = itertools.takewhile(lambda _: time.perf_counter() - started < duration, plan)
    await fan_out(server, timely, claim)
    wall = time.perf_counter() - started
    tally.cpu += server.cpu_seconds() - cpu
    require(granted, "no claim succeeded")
    tally.operations += len(granted)
    tally.seconds.append(wall / len(granted))
    tally.detail = (
        f"{1 / tally.median:,.0f} claims/s, {tally.operations} granted, "
        f"{tally.counts['spurious']} spurious 409s"
    )
    await audit_and_release(server, fleet, granted)


async def hotspot_round(server: Server, fleet: Fleet, tally: Tally) -> None:
    host = max(fleet.hosts, key=lambda h: h.numas[0].free("VCPU"))
    numa = host.numas[0]
    slots = numa.free("VCPU") // 4
    allocation = {numa.uuid: {"VCPU": 4, "MEMORY_MB": 8192}, host.root.uuid: {"DISK_GB": 32}}
    granted: dict[str, Allocation] = {}

    async def race(connection: Connection, _client: int) -> None:
        for _ in range(10 * slots):
            consumer, request = claim_request(allocation)
            status, body = await connection.send(request)
            if status == 204:
                granted[consumer] = allocation
                continue
            require(status == 409, f"status {status}: {body[:300]!r}")
            if b"placement.concurrent_update" not in body:
                return  # The host is full.
            tally.counts["spurious"] += 1

    cpu, started = server.cpu_seconds(), time.perf_counter()
    await fan_out(server, range(CLIENTS), race)
    wall = time.perf_counter() - started
    tally.cpu += server.cpu_seconds() - cpu
    # Upstream can lose this race. That is reported, but only the target fails for it.
    overfilled = len(granted) > slots and server.name == "upstream"
    require(overfilled or len(granted) == slots, f"{len(granted)} claims granted for {slots} slots")
    tally.counts["overfilled"] += overfilled
    tally.operations += 1
    tally.seconds.append(wall)
    tally.detail = (
        f"{slots} slots, over-allocated in {tally.counts['overfilled']} of {tally.operations} "
        f"races, {tally.counts['spurious']} spurious 409s"
    )
    await audit_and_release(server, fleet, granted)


async def one_round(name: str, server: Server, fleet: Fleet, duration: float, tally: Tally) -> None:
    try:
        if name == "claims":
            await claims_round(server, fleet, 2 * duration, tally)
        elif name == "hotspot":
            await hotspot_round(server, fleet, tally)
        else:
            await query_round(server, fleet, QUERIES[name], duration, tally)
    except TimeoutError as error:
        raise BenchError(f"{name}: {server.name}: no answer in {server.timeout:g} s") from error
    except (BenchError, OSError) as error:
        raise BenchError(f"{name}: {server.name}: {error}") from error
