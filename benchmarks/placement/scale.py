"""Moorage on a large fleet against Moorage on one a tenth of the size, in one run.

Hosts have about 20 consumers each. The figures are the cost of flat, nested and
claims on the large fleet as a multiple of their cost on the small one; the large
server's peak RSS; the share of their rate that claims keep while one client loops
the heaviest query; and the time from a restart to the first candidates.

Exit status: 0 passed, 1 a bound was missed, 2 a wrong answer or a benchmark that
could not run.
"""

import argparse
import asyncio
import contextlib
import itertools
import multiprocessing
import re
import statistics
import sys
import time
from collections.abc import Iterator
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

from benchmarks.placement.checks import check_answer
from benchmarks.placement.client import Connection, http_request
from benchmarks.placement.errors import exit_status, require
from benchmarks.placement.fleet import Fleet
from benchmarks.placement.loading import load
from benchmarks.placement.measuring import take_turns
from benchmarks.placement.options import port_range
from benchmarks.placement.queries import QUERIES, Query
from benchmarks.placement.servers import MOORAGE, Server, scratch_directory, target_server
from benchmarks.placement.workloads import Tally, one_round

SMALL_GUESTS = (4, 4, 4, 8)
AT_MOST = {"flat": 2, "nested": 2, "claims": 2, "rss-MB": 500, "restart-s": 10}
AT_LEAST = {"claims-kept": 1 / 3}


async def ask(server: Server, query: Query) -> bytes:
    with contextlib.closing(Connection(server)) as connection:
        status, body = await connection.send(http_request("GET", query.path))
    require(status == 200, f"status {status}: {body[:300]!r}")
    return body


def loop_query(server: Server, query: Query, answered: "Synchronized[int]") -> None:
    async def loop() -> None:
        connection = Connection(server)
        for serial in itertools.count():
            status, _ = await connection.send(http_request("GET", query.variant(serial).path))
            require(status == 200, f"the looping query got status {status}")
            answered.value += 1

    asyncio.run(loop())


@contextlib.contextmanager
def looping(server: Server, query: Query, answers: list[int]) -> Iterator[None]:
    """In a process of its own, so that reading its answers does not slow the claiming clients."""
    context = multiprocessing.get_context("spawn")
    answered = context.Value("q", 0)
    process = context.Process(target=loop_query, args=(server, query, answered))
    process.start()
    try:
        while process.is_alive() and not answered.value:
            time.sleep(0.05)
        yield
        require(process.is_alive(), "the looping client failed")
        answers.append(answered.value)
    finally:
        process.terminate()
        process.join()


def heaviest_query(server: Server, fleet: Fleet, duration: float) -> str:
    tallies = {name: Tally() for name in QUERIES}
    for name, tally in tallies.items():
        asyncio.run(one_round(name, server, fleet, duration / 2, tally))
    return max(tallies, key=lambda name: tallies[name].median)


def claims_kept(server: Server, fleet: Fleet, args: argparse.Namespace) -> float:
    name = heaviest_query(server, fleet, args.duration)
    alone, disturbed, answers = Tally(), Tally(), list[int]()
    for _ in range(args.rounds):
        asyncio.run(one_round("claims", server, fleet, args.duration, alone))
        with looping(server, QUERIES[name], answers):
            asyncio.run(one_round("claims", server, fleet, args.duration, disturbed))
    print(
        f"{'claims':<11}{server.name:<9}{1 / alone.median:,.0f}/s alone, "
        f"{1 / disturbed.median:,.0f}/s beside a loop of {name} ({sum(answers)} answers)"
    )
    return statistics.median(a / b for a, b in zip(alone.seconds, disturbed.seconds, strict=True))


def peak_rss_megabytes(server: Server) -> float:
    status = Path(f"/proc/{server.pids[0]}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024 / 1e6


def benchmark(args: argparse.Namespace) -> int:
    fleets = [Fleet(hosts, args.seed, SMALL_GUESTS) for hosts in (args.hosts // 10, args.hosts)]
    figures: dict[str, float] = {}
    with scratch_directory() as small, scratch_directory() as large:
        with contextlib.ExitStack() as stack:
            contestants = []
            for fleet, scratch in zip(fleets, (small, large), strict=True):
                name = str(len(fleet.hosts))
                consumers = sum(len(host.consumers) for host in fleet.hosts)
                print(f"{name} hosts, {len(fleet.providers)} providers, {consumers} consumers")
                serving = target_server(MOORAGE, scratch, args.ports, args.timeout, name)
                contestants.append((stack.enter_context(serving), fleet))
                asyncio.run(load(*contestants[-1], clients=64))
            for workload in ("flat", "nested", "claims"):
                few, many = asyncio.run(take_turns(workload, contestants, args))
                rounds = zip(few.seconds, many.seconds, strict=True)
                figures[workload] = statistics.median(b / a for a, b in rounds)
            figures["claims-kept"] = claims_kept(*contestants[-1], args)
            rss = peak_rss_megabytes(contestants[-1][0])
        started = time.perf_counter()
        with target_server(MOORAGE, large, args.ports, args.timeout) as server:
            body = asyncio.run(ask(server, QUERIES["flat"]))
            figures["restart-s"] = time.perf_counter() - started
            wall, cpu = figures["restart-s"], server.cpu_seconds()
            print(f"{'restart':<11}{args.hosts:<9}{wall:9.1f} s      cpu {cpu:.1f} s")
            figures["rss-MB"] = max(rss, peak_rss_megabytes(server))
    check_answer(fleets[-1], QUERIES["flat"], QUERIES["flat"].expected_count(fleets[-1]), body)
    missed = [name for name, bound in AT_MOST.items() if figures[name] > bound]
    missed += [name for name, bound in AT_LEAST.items() if figures[name] < bound]
    verdict = [f"MISSED={','.join(missed)}"] if missed else []
    print(
        f"hosts={args.hosts}", *(f"{name}={each:.2f}" for name, each in figures.items()), *verdict
    )
    return 1 if missed else 0


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.placement.scale",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--hosts", type=int, default=10_000, help="the large fleet's size (default 10000)")
    add("--seed", type=int, default=1)
    add("--rounds", type=int, default=5, help="turns per server and workload (default 5)")
    add("--duration", type=float, default=1.0, help="seconds per turn, doubled for claims")
    add("--timeout", type=float, default=120.0, help="seconds allowed for one request")
    add("--ports", type=port_range, default=range(1), metavar="LOW-HIGH", help="default: any")
    args = parser.parse_args()
    if args.hosts < 100 or args.rounds < 1 or args.duration <= 0:
        parser.error("--hosts must be at least 100, and --rounds and --duration positive")
    return args


if __name__ == "__main__":
    sys.exit(exit_status(benchmark, parse_args()))
