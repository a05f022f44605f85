"""What a search and a page of devices cost on a large fleet.

    python -m benchmarks.find [--hosts 10000]

In this process and in CPU time. A claim waits for at most one step.
"""

import argparse
import contextlib
import gc
import itertools
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.agents import SimHost
from benchmarks.large_fleet import copy_seeded
from benchmarks.placement.errors import require
from moorage_common.wire.addresses import GuestAddress, GuestAddresses
from moorage_common.wire.devices import DeviceQuery
from moorage_common.wire.find import FindQuery
from moorage_reconciler.advice.find.search import find
from moorage_reconciler.hosts.device_list import list_devices
from moorage_reconciler.ledger import loading
from moorage_reconciler.model.evidence import Evidence, HostEvidence
from moorage_reconciler.model.fleet import Fleet, finish
from moorage_reconciler.model.tables import TABLES
from moorage_reconciler.model.token import Caller
from moorage_reconciler.store.location import Location

ADMIN = Caller("admin", None, frozenset(["admin"]))
ROUNDS = 3


def nics(number):
    octets = number.to_bytes(3)
    mac = "52:54:00:" + octets.hex(":")
    return GuestAddresses((mac,), (GuestAddress("10." + ".".join(map(str, octets)), mac, "dhcp"),))


def load(hosts):
    with tempfile.TemporaryDirectory() as scratch:
        copy_seeded(Path(scratch), hosts)
        with contextlib.closing(Location.parse(None, Path(scratch)).open()) as store:
            fleet = Fleet(TABLES)
            fleet.apply(loading.load(store, TABLES))
    finish(fleet.build_indexes())
    evidence = Evidence()
    for number, host in enumerate(map(SimHost, range(hosts))):
        domains = {each.uuid: each for each in host.domains().domains}
        book = {uuid: nics(number * len(domains) + n) for n, uuid in enumerate(domains)}
        evidence[host.id] = HostEvidence(domains=domains, addresses=book)
    gc.freeze()
    return fleet, evidence


def timed(steps):
    """Its result, and the seconds of each step."""
    times = [time.thread_time()]
    try:
        while True:
            next(steps)
            times.append(time.thread_time())
    except StopIteration as done:
        times.append(time.thread_time())
        return done.value, [b - a for a, b in itertools.pairwise(times)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    hosts = parser.parse_args().hosts
    fleet, evidence = load(hosts)
    host = SimHost(hosts // 2)
    searches = {
        "one guest's name": (f"{host.name}-VM7", f"{host.name}-vm7"),
        "a part of every name": ("vm", "host000000-vm0"),
        "a part of a UUID": (host.guests()[3][:13], f"{host.name}-vm3"),
        "an IP address": ("10.0.0.21", "host000001-vm1"),
        "a part of every IP address": ("10.", "host000000-vm0"),
        "a MAC": ("52-54-00-00-00-15", "host000001-vm1"),
        "a PCI address on every host": ("01:00.0", "host000000-pf-0000:01:00.0"),
    }

    def measure(name, begin, is_right):
        rounds = [timed(begin()) for _ in range(ROUNDS)]
        require(all(is_right(result) for result, _ in rounds), f"{name}: {rounds[0][0]}")
        total, longest = (statistics.median(f(steps) for _, steps in rounds) for f in (sum, max))
        print(f"{name:<30} {total * 1000:6.0f} ms; longest step {longest * 1000:.1f} ms")

    for name, (text, best) in searches.items():
        measure(
            name,
            lambda text=text: find(fleet, evidence, ADMIN, FindQuery(text)),
            lambda found, best=best: found.matches[0].name == best,
        )
    page = DeviceQuery("all")
    measure(
        "a page of devices",
        lambda: list_devices(fleet, evidence, 0.0, page),
        lambda found: len(found.devices) == min(page.limit, 2 * hosts),
    )


if __name__ == "__main__":
    main()
