"""What the agent costs a hypervisor: `python -m benchmarks.agent`.

It needs lstopo (hwloc-nox), libvirtd with QEMU, and the host captures beside the checkout.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from moorage_agent.scan import scan_once
from moorage_agent.settings import load_settings
from tests.agent.harness import COMMAND, SyncServer, daemon
from tests.support.captures import HOSTS, unpack
from tests.support.libvirtd import Libvirtd
from tests.support.waiting import until

CAPTURE = "xeon-hugepages-matrox"
RUNS = 9
IDLE_SECONDS = 5
MOST_SCAN_MS, MOST_RSS_MB, MOST_EVENT_MS = 200, 60, 2000


def cpu_ms(work: Callable[[], object]) -> float:
    """The median CPU time of this process and its children."""

    def spent() -> float:
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    samples = []
    for _ in range(RUNS):
        before = spent()
        work()
        samples.append((spent() - before) * 1000)
    return statistics.median(samples)


def measure_scan(scratch: Path) -> bool:
    root = unpack(CAPTURE, scratch / "capture")
    settings = load_settings(root)
    # Without HWLOC_COMPONENTS, lstopo would add this machine's CPU and PCI bus.
    environment = {**os.environ, "HWLOC_FSROOT": str(root), "HWLOC_COMPONENTS": "linux,stop"}

    def command(*words: object) -> Callable[[], object]:
        arguments = list(map(str, words))
        return lambda: subprocess.run(arguments, env=environment, capture_output=True, check=True)

    scan = cpu_ms(lambda: scan_once(settings))
    lstopo = cpu_ms(command("lstopo-no-graphics", "--whole-io", "--of", "xml"))
    whole = cpu_ms(command(*COMMAND, "discover", "--json", "--root", root))
    print(f"{CAPTURE}, {len(scan_once(settings).facts.functions)} PCI functions, CPU time")
    print(f"  one scan                   {scan:6.0f} ms  (target {MOST_SCAN_MS})")
    print(f"  lstopo, whole process      {lstopo:6.0f} ms  (a scan is {scan / lstopo:.1f}x that)")
    print(f"  discover, whole process    {whole:6.0f} ms")
    return scan <= MOST_SCAN_MS


def event_ms(libvirtd: Libvirtd, server: SyncServer, name: str) -> float:
    """From libvirt defining a domain until a report that holds it is applied."""
    uuid = libvirtd.define_domain(name)
    started = time.monotonic()
    until(lambda: any(each.uuid == uuid for each in server.applied[-1].domains.domains))
    return (time.monotonic() - started) * 1000


def measure_daemon(scratch: Path) -> bool:
    with Libvirtd() as libvirtd, SyncServer() as server:
        libvirtd.start_domain("running")
        options = ["--url", server.url, "--state-dir", scratch, "--libvirt-uri", libvirtd.uri]
        with daemon(scratch / "log", *options) as process:
            until(lambda: server.applied and server.applied[-1].domains.domains)
            slowest = max(event_ms(libvirtd, server, f"guest{n}") for n in range(RUNS))
            time.sleep(IDLE_SECONDS)
            rss = psutil.Process(process.pid).memory_info().rss / 1e6
    print(f"The daemon on this machine, connected to libvirtd with {RUNS + 1} domains")
    print(f"  idle RSS                   {rss:6.1f} MB  (target {MOST_RSS_MB})")
    print(f"  slowest event to report    {slowest:6.0f} ms  (target {MOST_EVENT_MS})")
    return rss < MOST_RSS_MB and slowest <= MOST_EVENT_MS


def main() -> None:
    if not HOSTS.is_dir():
        sys.exit(f"this needs the host captures in {HOSTS}")
    with tempfile.TemporaryDirectory() as scratch:
        met = [measure_scan(Path(scratch)), measure_daemon(Path(scratch))]
    sys.exit(0 if all(met) else "a target was missed")


if __name__ == "__main__":
    main()
