"""Servers take turns at a workload, and their figures are compared."""

from __future__ import annotations

import argparse
import math
import statistics
from collections.abc import Sequence

from benchmarks.placement.errors import require
from benchmarks.placement.fleet import Fleet
from benchmarks.placement.servers import Server
from benchmarks.placement.workloads import Tally, one_round


async def take_turns(
    name: str, contestants: Sequence[tuple[Server, Fleet]], args: argparse.Namespace
) -> list[Tally]:
    """Warm each server up, run the rounds in alternating order, and print each one's figures."""
    turns = [(server, fleet, Tally()) for server, fleet in contestants]
    for server, fleet, tally in turns:
        warm_up = Tally()
        await one_round(name, server, fleet, args.duration / 4, warm_up)
        tally.counts["serial"] = warm_up.counts["serial"]
    for index in range(args.rounds):
        for server, fleet, tally in reversed(turns) if index % 2 else turns:
            await one_round(name, server, fleet, args.duration, tally)
    for server, _, tally in turns:
        print(
            f"{name:<11}{server.name:<9}{tally.median * 1e3:9.2f} ms     "
            f"(best {min(tally.seconds) * 1e3:.2f})  cpu {tally.cpu_each * 1e3:.2f} ms  "
            f"{tally.detail}",
            flush=True,
        )
    return [tally for _, _, tally in turns]


async def measure(
    name: str, servers: Sequence[Server], fleet: Fleet, args: argparse.Namespace
) -> tuple[str, float | None]:
    """Run one workload; return the first server's figure and, given two servers, the ratio."""
    if name == "rss":
        sizes = []
        for server in servers:
            rss, pss = server.rss_bytes() / 2**20, server.pss_bytes() / 2**20
            print(f"{name:<11}{server.name:<9}{rss:9.0f} MiB    {pss:.0f} MiB, shared pages once")
            sizes.append(rss if math.isnan(pss) else pss)
        return f"{sizes[0]:.0f}MiB", sizes[1] / sizes[0] if len(sizes) == 2 else None

    tallies = await take_turns(name, [(server, fleet) for server in servers], args)
    first = tallies[0]
    figure = f"{1 / first.median:.0f}/s" if name == "claims" else f"{first.median * 1e3:.1f}ms"
    if len(tallies) == 1:
        return figure, None
    peer = tallies[1]
    # A thousand orderings of one host's GPUs are cheap to produce and of no use to a scheduler.
    require(
        first.counts["hosts"] >= args.min_spread * peer.counts["hosts"],
        f"{name}: target offers {first.counts['hosts']} hosts, upstream {peer.counts['hosts']}",
    )
    ratios = [theirs / ours for ours, theirs in zip(first.seconds, peer.seconds, strict=True)]
    cpu_ratio = peer.cpu_each / first.cpu_each if first.cpu else math.nan
    ratio = statistics.median(ratios)
    print(
        f"{name:<11}{'ratio':<9}{ratio:9.2f} x      "
        f"(rounds {min(ratios):.2f} to {max(ratios):.2f})  cpu {cpu_ratio:.2f} x",
        flush=True,
    )
    return figure, ratio
