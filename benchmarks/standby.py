"""What a second reconciler adds: `python -m benchmarks.standby`.

Reads go to the active reconciler and to a standby in alternating rounds, on PostgreSQL. Each has a
core, and the clients use the others. Two cores leave none for clients while both work, so the
figure is from CPU time: the pair answers 1 + (CPU for a read on the active one) / (CPU on the
standby) times as much as one. The standby is charged with the database's CPU too. Then come the
same sum of their rates, both at once by the clock, and what forwarding costs.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import uvloop

from benchmarks.placement import servers
from benchmarks.placement.checks import check_answer
from benchmarks.placement.client import CLIENTS, Connection, fan_out, http_request
from benchmarks.placement.errors import require
from benchmarks.placement.fleet import Fleet
from benchmarks.placement.loading import load
from benchmarks.placement.queries import QUERIES
from tests.support.agents import SimAgent
from tests.support.postgres import Postgres
from tests.support.server import Server
from tests.support.waiting import until

LEAST_GAIN = 1.7
CORES = sorted(os.sched_getaffinity(0))


class Workload(NamedTuple):
    request: Callable[[int], bytes]
    is_right: Callable[[int, bytes], bool]


class Round(NamedTuple):
    rate: float
    cpu: dict[str, float]
    """Seconds for each request, by process."""


def reads(fleet: Fleet) -> dict[str, Workload]:
    def candidates(name: str) -> Workload:
        query, count = QUERIES[name], QUERIES[name].expected_count(fleet)

        def is_right(serial: int, body: bytes) -> bool:
            if serial == 0:
                check_answer(fleet, query.variant(0), count, body)
            return body.count(b'"mappings"') == count

        return Workload(lambda serial: http_request("GET", query.variant(serial).path), is_right)

    guests = [guest for host in fleet.hosts for guest in host.consumers]
    allocations = Workload(
        lambda serial: http_request("GET", f"/allocations/{guests[serial % len(guests)]}"),
        lambda _, body: b'"resources"' in body,
    )
    return {"flat": candidates("flat"), "flat10": candidates("flat10"), "allocations": allocations}


def give_cores(targets: Sequence[servers.Server]) -> None:
    """Alone, either gets the same core, since a virtual machine's cores differ in speed."""
    for target, core in zip(targets, itertools.cycle(CORES)):
        for thread in psutil.Process(target.pids[0]).threads():
            os.sched_setaffinity(thread.id, [core])
    os.sched_setaffinity(0, CORES[len(targets) :] or CORES)


async def one_round(
    workload: Workload,
    targets: Sequence[servers.Server],
    watched: Sequence[servers.Server],
    seconds: float,
) -> Round:
    serials = itertools.count()

    async def ask(connection: Connection, _: object) -> None:
        while time.perf_counter() < end:
            status, body = await connection.send(workload.request(serial := next(serials)))
            require(status == 200 and workload.is_right(serial, body), f"{status} {body[:200]!r}")

    give_cores(targets)
    before, began = [each.cpu_seconds() for each in watched], time.perf_counter()
    end = began + seconds
    await asyncio.gather(*(fan_out(each, range(CLIENTS), ask) for each in targets))
    wall, count = time.perf_counter() - began, next(serials)
    used = {it.name: it.cpu_seconds() - was for it, was in zip(watched, before, strict=True)}
    return Round(count / wall, {name: each / count for name, each in used.items()})


def micros(rounds: Sequence[Round], name: str) -> str:
    return f"{statistics.median(each.cpu[name] for each in rounds) * 1e6:,.0f} us"


async def compare(watched: Sequence[servers.Server], args: argparse.Namespace) -> bool:
    active, standby, _ = watched
    await load(active, fleet := Fleet(args.hosts, 1), clients=64)

    async def in_turns(workload: Workload, *ways: Sequence[servers.Server]) -> list[list[Round]]:
        rounds = [
            [await one_round(workload, each, watched, args.duration) for each in ways]
            for _ in range(args.rounds + 1)
        ]
        return [list(each) for each in zip(*rounds[1:], strict=True)]  # The first warms up.

    gains = []
    for name, workload in reads(fleet).items():
        first, second, both = await in_turns(workload, [active], [standby], [active, standby])
        gains.append(
            statistics.median(
                1 + one.cpu["active"] / (other.cpu["standby"] + other.cpu["database"])
                for one, other in zip(first, second, strict=True)
            )
        )
        summed = statistics.median(1 + b.rate / a.rate for a, b in zip(first, second, strict=True))
        by_clock = statistics.median(b.rate / a.rate for a, b in zip(first, both, strict=True))
        print(
            f"{name:<12}active {micros(first, 'active')}, standby {micros(second, 'standby')} and "
            f"the database {micros(second, 'database')}: {gains[-1]:.2f} times by CPU, "
            f"{summed:.2f} by their rates, {by_clock:.2f} with both at once"
        )
    sync = http_request("POST", "/v1/sync", SimAgent("h1").request())
    workload = Workload(lambda _: sync, lambda _, body: b"ticket" in body)
    direct, passed = await in_turns(workload, [active], [standby])
    print(
        f"{'sync':<12}active {micros(direct, 'active')}; through the standby "
        f"{micros(passed, 'standby')} there and {micros(passed, 'active')} on the active one"
    )
    return min(gains) >= LEAST_GAIN


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--duration", type=float, default=1.0, help="seconds for each round")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = stack.enter_context(Postgres())
        database, watched = cluster.new_database(), []
        for name in ("active", "standby"):
            server = Server(scratch / name, "--database", database, config="drain = 0")
            stack.enter_context(server)
            watched.append(servers.Server(name, server.url, [server.process.pid], 120))
        until(lambda: server.http.get("/servingz").is_success, "the standby to serve")
        watched.append(servers.Server("database", "", [cluster.process.pid], 0))
        met = uvloop.run(compare(watched, args))
        counted = server.http.get("/metrics").text
        require("moorage_active 0" in counted, "the standby took over meanwhile")
    print("every target met" if met else "MISSED a target")
    return not met


if __name__ == "__main__":
    sys.exit(main())
