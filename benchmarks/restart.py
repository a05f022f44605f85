"""A restart of this checkout against one of an earlier commit: `python -m benchmarks.restart`.

Both start on copies of one seeded database, in turns, with their bytecode compiled as an installed
package has it. The time runs until a claim is granted. SIGKILL follows on SQLite. On a server it is
SIGTERM, or the next start would mostly wait for the lease. This checkout is also timed without the
image that it keeps of the fleet.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from benchmarks.agents import SimHost
from benchmarks.failover import database_of
from benchmarks.large_fleet import LargeServer, copy_seeded, seed
from benchmarks.placement.loading import claim_body
from moorage_reconciler.store.location import Location

ROOT = Path(__file__).parent.parent
PACKAGES = ("common", "reconciler")
MOST = 0.5


def restart(
    server: LargeServer, source: Path, then: Callable[[], object] = bool
) -> tuple[float, float]:
    """Seconds on the clock, and of CPU."""
    path = os.pathsep.join(str(source / each) for each in PACKAGES)
    cache = {"PYTHONPYCACHEPREFIX": str(server.directory), "PYTHONDONTWRITEBYTECODE": ""}
    claim = claim_body({SimHost(0).provider("root"): {"DISK_GB": 1}})
    started = time.monotonic()
    try:
        with mock.patch.dict(os.environ, PYTHONPATH=path, **cache):
            server.start()
        server.http.put(f"/allocations/{uuid.uuid4()}", json=claim).raise_for_status()
        took = time.monotonic() - started, server.cpu_seconds()
        then()
        if server.arguments:
            server.stop()
        return took
    finally:
        server.kill()


def seeded(
    stack: contextlib.ExitStack, directory: Path, options: argparse.Namespace
) -> LargeServer:
    if options.database == "sqlite":
        copy_seeded((server := LargeServer(directory)).state_dir, options.hosts)
        return server
    url, _ = stack.enter_context(database_of(options.database))
    seed(Location.parse(url, directory), options.hosts)
    return LargeServer(directory, "--database", url)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="27fe1aa", metavar="COMMIT")
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--database", choices=("sqlite", "postgres", "mariadb"), default="sqlite")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        archive = subprocess.check_output(["git", "archive", options.against, *PACKAGES], cwd=ROOT)
        subprocess.run(["tar", "-xC", scratch], input=archive, check=True)
        old, new, bare = (seeded(stack, Path(scratch, e), options) for e in ("old", "new", "bare"))
        sides = {
            options.against: (old, Path(scratch)),
            "now": (new, ROOT),
            "no image": (bare, ROOT),
        }
        for server, source in sides.values():
            restart(server, source, server.wait_for_image if server is new else bool)  # Compiles.
        rounds = [{name: restart(*sides[name]) for name in sides} for _ in range(options.rounds)]
    ratios = {}
    for name in sides:
        for at, unit in enumerate(("on the clock", "of CPU")):
            seconds = statistics.median(each[name][at] for each in rounds)
            ratio = statistics.median(e[name][at] / e[options.against][at] for e in rounds)
            ratios[name] = max(ratio, ratios.get(name, 0))
            print(f"{name}: {seconds:.2f} s {unit}, {ratio:.2f} times")
    return ratios["now"] > MOST


if __name__ == "__main__":
    sys.exit(main())
