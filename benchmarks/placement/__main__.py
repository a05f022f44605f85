"""Run the workloads against Moorage, another server or upstream."""

from __future__ import annotations

import argparse
import contextlib
import sys

import uvloop

from benchmarks.placement.errors import exit_status
from benchmarks.placement.fleet import Fleet
from benchmarks.placement.loading import load
from benchmarks.placement.measuring import measure
from benchmarks.placement.options import parse_args
from benchmarks.placement.servers import Server, scratch_directory, target_server
from benchmarks.placement.upstream import loaded_database, upstream_api
from tests.support.mariadb import Mariadb


def benchmark(args: argparse.Namespace) -> int:
    fleet = Fleet(args.hosts, args.seed)
    consumers = sum(len(host.consumers) for host in fleet.hosts)
    print(f"{args.hosts} hosts, {len(fleet.providers)} providers, {consumers} consumers")
    with contextlib.ExitStack() as stack:
        if args.mariadb:  # Both in one database, as after a cut-over.
            mariadb = stack.enter_context(Mariadb("--innodb-buffer-pool-size=256M"))
            url, pid = mariadb.new_database(), mariadb.process.pid
            args.serve += f" --database {url}"
        elif args.vs_upstream:
            database = stack.enter_context(loaded_database(fleet, args.seed, args.ports))
            url, pid = database.url, database.pid
        if args.postgres:
            database.tool("psql", "-c", "CREATE DATABASE moorage")
            args.serve += f" --database postgresql://bench@/moorage?host={database.directory}"
        if args.url:
            servers = [Server("target", args.url, args.pid, args.timeout)]
        else:
            scratch = stack.enter_context(scratch_directory())
            target = target_server(args.serve, scratch, args.ports, args.timeout)
            servers = [stack.enter_context(target)]
        if args.mariadb:
            servers[0].pids.append(pid)
        uvloop.run(load(servers[0], fleet))
        if args.vs_upstream:
            upstream = upstream_api(url, pid, dict(args.upstream_option), args.ports, args.timeout)
            servers.append(stack.enter_context(upstream))
            if args.mariadb:
                uvloop.run(load(servers[1], fleet))
        results = {n: uvloop.run(measure(n, servers, fleet, args)) for n in args.workloads}

    missed = [name for name, bar in args.min_ratio if not (results[name][1] or 0) >= bar]
    figures = [
        f"{name}={figure}" + ("" if ratio is None else f"({ratio:.1f}x)")
        for name, (figure, ratio) in results.items()
    ]
    verdict = [f"MISSED={','.join(missed)}"] if missed else []
    print(servers[0].name, f"hosts={args.hosts}", *figures, *verdict)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(exit_status(benchmark, parse_args()))
