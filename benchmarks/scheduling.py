"""Durable scheduling decisions a second: `python -m benchmarks.scheduling`.

Requests go over HTTP to a real `moorage serve` that syncs every commit. The clock stops when the
last has its host, claim, order and events on disk. The server is then killed and started again,
and every decision is checked against what it reads back.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import uvloop
from msgspec.structs import replace

from benchmarks.placement.client import Connection, fan_out, http_request
from benchmarks.placement.errors import require
from benchmarks.placement.servers import Server as Target
from moorage_common.wire.sync import SYNC_PATH
from tests.support.agents import SimAgent, gpu, host_tree
from tests.support.released import python_of
from tests.support.server import BIN, Server

LEAST_RATE, AIM = 500, 1500
INSTANCES = "/v1/projects/bench/compute/instances"
FLAVORS = {
    "small": (2, 4096, {}),
    "medium": (8, 16384, {}),
    "pinned": (4, 8192, {"hw:cpu_policy": "dedicated", "hw:mem_page_size": "2MB"}),
    "gpu": (8, 32768, {"resources:VGPU": "1"}),
    "wide": (48, 65536, {}),
}
WORKLOADS = {
    "one flavor": ["small"],
    "mixed": [*["small"] * 10, *["medium"] * 5, *["pinned"] * 2, *["gpu"] * 2, "wide"],
}


def agent(number: int) -> SimAgent:
    """Two nodes of 32 CPUs. A tenth have GPUs, and a quarter keep their disks in one pool."""
    gpus = [gpu(f"0000:0{n}:00.0", node=n, vgpus=4) for n in (0, 1)] if number % 10 == 0 else []
    tree = host_tree(
        cpus=32,
        memory_mb=131072,
        hugepages=8192,
        dedicated=(*range(4), *range(32, 36)),
        devices=gpus,
        rack=f"rack{number // 40}",
        **({"pool": "shared", "disk_gb": 10**7} if number % 4 == 0 else {"disk_gb": 4000}),
    )
    return SimAgent(f"host{number:05}", replace(tree, launches=True), interval=86400)


async def register(connection: Connection, number: int) -> None:
    host = agent(number)
    host.ticket = (await connection.call("POST", SYNC_PATH, host.request()))["ticket"]
    answer = await connection.call("POST", SYNC_PATH, host.scan())
    require(answer.get("applied", False), f"{host.name} was not registered: {answer}")


async def decisions(connection: Connection) -> int:
    _, text = await connection.send(http_request("GET", "/metrics"))
    counts = re.findall(rb"^moorage_scheduling_decisions_total\S* (\S+)", text, re.MULTILINE)
    return int(sum(map(float, counts)))


async def burst(target: Target, flavors: Sequence[str], count: int, clients: int) -> float:
    """Seconds until all are decided."""
    bodies = (
        {"name": f"vm{n}", "flavor": f} for n, f in zip(range(count), itertools.cycle(flavors))
    )
    requests = [http_request("POST", INSTANCES, body) for body in bodies]

    answers: list[bytes] = []

    async def post(connection: Connection, request: bytes) -> None:
        status, answer = await connection.send(request)
        require(status == 202, f"a request was refused: {answer[:300]!r}")
        answers.append(answer)

    with contextlib.closing(Connection(target)) as connection:
        wanted = await decisions(connection) + count
        started = time.perf_counter()
        await fan_out(target, requests, post, clients)
        # A scrape costs as much as dozens of decisions, so it only confirms that the end has come.
        last = f"{INSTANCES}/{json.loads(answers[-1])['id']}"
        while not ("host" in (view := await connection.call("GET", last)) or view["fault"]):
            await asyncio.sleep(0.02)
        ended = time.perf_counter()
        while await decisions(connection) < wanted:
            await asyncio.sleep(0.1)
            ended = time.perf_counter()
        return ended - started


def check_durable(server: Server, expected: int) -> None:
    server.kill()
    server.start()
    views, params = [], {}
    while True:
        page = server.http.get(INSTANCES, params=params).raise_for_status().json()
        views += page["instances"]
        if not (marker := page["next"]):
            break
        params = {"marker": marker}
    require(len(views) == expected, f"{len(views)} of {expected} instances were kept")
    cpus: Counter[str] = Counter()
    for view in views:
        held = view.get("allocations", {})
        require(bool(held), f"{view['name']} has no claim: {view['fault']}")
        claimed = sum(each.get("VCPU", 0) + each.get("PCPU", 0) for each in held.values())
        require(claimed == view["vcpus"], f"{view['name']} holds {held}")
        cpus.update({name: each.get("VCPU", 0) for name, each in held.items()})
    require(max(cpus.values()) <= 28, "a NUMA node was booked beyond its CPUs")


async def measure(server: Server, options: argparse.Namespace) -> dict[str, float]:
    target = Target("moorage", server.url, [server.process.pid], timeout=600)
    await fan_out(target, range(options.hosts), register)
    for name, (vcpus, ram_mb, specs) in FLAVORS.items():
        body = {"name": name, "vcpus": vcpus, "ramMb": ram_mb, "diskGb": 20, "extraSpecs": specs}
        server.http.post("/v1/flavors", json=body).raise_for_status()
    rates = {}
    for name, flavors in WORKLOADS.items():
        cpu = target.cpu_seconds()
        seconds = await burst(target, flavors, options.requests, options.clients)
        cpu = target.cpu_seconds() - cpu
        rates[name] = options.requests / seconds
        each = f"{1000 * cpu / options.requests:.2f} ms of server CPU each"
        print(f"{name:<12}{rates[name]:7.0f} decisions/s  {rates[name] / LEAST_RATE:.1f}x  {each}")
    return rates


def run(options: argparse.Namespace, commit: str | None) -> dict[str, float]:
    print(commit or "this checkout", flush=True)
    database = ["--database", options.database] if options.database else []
    with tempfile.TemporaryDirectory(dir=options.dir) as directory:
        program = commit and [*python_of(commit, Path(directory, "source")), BIN / "moorage"]
        with Server(directory, *database, program=program) as server:
            rates = uvloop.run(measure(server, options))
            check_durable(server, options.requests * len(WORKLOADS))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=5000)
    parser.add_argument("--requests", type=int, help="for each workload; default: one a host")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=1)
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--against", metavar="COMMIT", help="take turns with its reconciler")
    either.add_argument("--database", help="an empty PostgreSQL database; default: SQLite")
    parser.add_argument("--dir", default="/var/tmp", help="for the state; it should be a real disk")
    options = parser.parse_args()
    if options.rounds < 1 or (options.database and options.rounds > 1):
        parser.error("--rounds must be positive, and 1 with --database")
    options.requests = options.requests or options.hosts
    print(f"{options.hosts} hosts; the target is {LEAST_RATE}/s and the aim {AIM}/s")
    ours, theirs = [], []
    for _ in range(options.rounds):
        ours.append(run(options, None))
        theirs += [run(options, options.against)] if options.against else []
    print("every decision survived a SIGKILL")
    for name in WORKLOADS if theirs else ():
        ratios = [new[name] / old[name] for new, old in zip(ours, theirs, strict=True)]
        spread = f"rounds {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name:<12}{statistics.median(ratios):7.2f} times {options.against}  ({spread})")
    if min(rate for each in ours for rate in each.values()) < LEAST_RATE:
        sys.exit(f"below {LEAST_RATE} decisions/s")


if __name__ == "__main__":
    main()
