"""How long a person waits: `python -m benchmarks.delays`.

For `moorage --help`, and for a libvirt event to reach the reconciler.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tests.support.libvirtd import Libvirtd
from tests.support.server import BIN, Server
from tests.support.waiting import until

MOST_HELP_RATIO, MOST_EVENT_SECONDS = 10, 2


def timed(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def help_ratio() -> float:
    commands = [sys.executable, "-c", "pass"], [BIN / "moorage", "--help"]
    rounds = [[timed(subprocess.check_output, each) for each in commands] for _ in range(30)]
    bare, ours = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"moorage --help: {ours * 1e3:.0f} ms, {ours / bare:.1f} times Python's {bare * 1e3:.0f} ms"
    )
    return ours / bare


def event_seconds(scratch: Path) -> float:
    def sees(guests: int) -> None:
        until(lambda: server.http.get("/v1/hosts/h1").json().get("guests") == guests)

    with Libvirtd() as libvirtd, Server(scratch / "events") as server:
        command = [BIN / "moorage-agent", "run", "--name", "h1", "--libvirt-uri", libvirtd.uri]
        command += ["--state-dir", scratch / "agent"]
        with subprocess.Popen(command, env=server.env, stderr=subprocess.DEVNULL) as agent:
            try:
                sees(0)
                delays = []
                for count in range(1, 11):
                    libvirtd.start_domain(f"vm{count}")
                    delays.append(timed(sees, count))
            finally:
                agent.terminate()
    print(f"a started domain is in the reconciler after at most {max(delays):.2f} s")
    return max(delays)


def main() -> int:
    met = [help_ratio() <= MOST_HELP_RATIO]
    with tempfile.TemporaryDirectory() as scratch:
        met.append(event_seconds(Path(scratch)) <= MOST_EVENT_SECONDS)
    print("every target met" if all(met) else "MISSED a target")
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
