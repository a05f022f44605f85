"""All the simulated hosts in one process: `python -m moorage_agent.demo URL DIRECTORY`.

A line on stdin asks every host to report. It is answered with a line once they all have, which
says what holds the domains: `libvirt` or `files`. The process ends when stdin does.
"""

import contextlib
import logging
import os
import queue
import sys
import threading
from pathlib import Path
from typing import Literal

from moorage_agent.demo.agents import SimulatedAgent, has_libvirt
from moorage_agent.demo.fleet import hosts
from moorage_common.command import run_command
from moorage_common.errors import MoorageError
from moorage_common.logs import configure_logging

_INTERVAL_SECONDS = 10.0

ScanCause = Literal["asked", "changed", "timer"]


def simulate(url: str, directory: Path) -> None:
    causes: queue.SimpleQueue[ScanCause] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[causes], daemon=True).start()
    with contextlib.ExitStack() as stack:
        agents = [
            SimulatedAgent(stack, host, directory / host.name, url, lambda: causes.put("changed"))
            for host in hosts()
        ]
        while True:
            cause = _next(causes)
            try:
                for agent in agents:
                    agent.report()
            except MoorageError:
                if cause == "asked":
                    raise
                continue  # As real agents do, they outlive a reconciler that is stopped or busy.
            if cause == "asked":
                print("libvirt" if has_libvirt() else "files", flush=True)


def _next(causes: "queue.SimpleQueue[ScanCause]") -> ScanCause:
    try:
        return causes.get(timeout=_INTERVAL_SECONDS)
    except queue.Empty:
        return "timer"


def _listen(causes: "queue.SimpleQueue[ScanCause]") -> None:
    while os.read(sys.stdin.fileno(), 1):
        causes.put("asked")
    os._exit(0)  # Nothing here is worth saving, and each builder would take seconds to stop.


if __name__ == "__main__":
    configure_logging(logging.ERROR)
    run_command("moorage demo", lambda: simulate(sys.argv[1], Path(sys.argv[2])))
