"""A restart of this checkout against one of an earlier commit: `python -m benchmarks.restart`.

Both start on copies of one seeded database, in turns, with their bytecode compiled as an installed
package has it. A start ends once it has granted a claim.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from unittest import mock

from benchmarks.agents import SimHost
from benchmarks.large_fleet import LargeServer, copy_seeded
from benchmarks.placement.loading import claim_body

ROOT = Path(__file__).parent.parent
PACKAGES = ("common", "reconciler")
MOST = 0.5


def restart(server: LargeServer, source: Path) -> tuple[float, float]:
    """Seconds on the clock, and of CPU."""
    path = os.pathsep.join(str(source / each) for each in PACKAGES)
    cache = {"PYTHONPYCACHEPREFIX": str(server.directory), "PYTHONDONTWRITEBYTECODE": ""}
    claim = claim_body({SimHost(0).provider("root"): {"DISK_GB": 1}})
    started = time.monotonic()
    try:
        with mock.patch.dict(os.environ, PYTHONPATH=path, **cache):
            server.start()
        server.http.put(f"/allocations/{uuid.uuid4()}", json=claim).raise_for_status()
        return time.monotonic() - started, server.cpu_seconds()
    finally:
        server.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="27fe1aa", metavar="COMMIT")
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", options.against, *PACKAGES], cwd=ROOT)
        subprocess.run(["tar", "-xC", scratch], input=archive, check=True)
        sides = [(LargeServer(Path(scratch, "then")), Path(scratch))]
        sides += [(LargeServer(Path(scratch, "now")), ROOT)]
        for server, source in sides:
            copy_seeded(server.state_dir, options.hosts)
            restart(server, source)  # It compiles.
        rounds = [[restart(*side) for side in sides] for _ in range(options.rounds)]
    ratios = []
    for at, name in enumerate(("on the clock", "of CPU")):
        then, now = (statistics.median(each[side][at] for each in rounds) for side in (0, 1))
        ratios.append(statistics.median(new[at] / old[at] for old, new in rounds))
        print(f"{now:.2f} s {name}, against {then:.2f} s for {options.against}: {ratios[-1]:.2f}")
    return max(ratios) > MOST


if __name__ == "__main__":
    sys.exit(main())
