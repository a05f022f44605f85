"""Starting, watching and stopping the servers under test."""

from __future__ import annotations

import contextlib
import math
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.placement.errors import BenchError, require

MOORAGE = (
    f"{shlex.quote(str(Path(sys.executable).with_name('moorage')))} serve "
    "--listen 127.0.0.1:{port} --state-dir {dir} --auth noauth"
)


@dataclass
class Server:
    name: str
    url: str
    pids: list[int]
    timeout: float

    def _total(self, measure: Callable[[psutil.Process], float]) -> float:
        if not self.pids:
            return math.nan
        total = 0.0
        for top in map(psutil.Process, self.pids):
            for process in (top, *top.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    total += measure(process)
        return total

    def cpu_seconds(self) -> float:
        # User and system time, of each process and of the children it has reaped.
        return self._total(lambda process: sum(process.cpu_times()[:4]))

    def rss_bytes(self) -> float:
        return self._total(lambda process: process.memory_info().rss)

    def pss_bytes(self) -> float:
        """Resident memory with shared pages counted once; NaN where unavailable."""
        try:
            return self._total(lambda p: getattr(p.memory_full_info(), "pss", math.nan))
        except psutil.AccessDenied:
            return math.nan


def free_port(ports: Sequence[int]) -> int:
    for port in ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return int(probe.getsockname()[1])
    raise BenchError("no free port in --ports")


def run(command: Sequence[str | Path], **options: Any) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    require(done.returncode == 0, f"{command[0]} failed: {done.stderr[-2000:]}")
    return str(done.stdout)


@contextlib.contextmanager
def daemon(
    command: Sequence[str | Path],
    log: Path,
    ready: Callable[[], bool],
    stop: signal.Signals = signal.SIGTERM,
    **options: Any,
) -> Iterator[int]:
    """Start a command in its own process group, wait until it is ready, and yield its PID."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, process_group=0, **options
        )
    try:
        deadline = time.monotonic() + 120
        while not ready():
            if process.poll() is not None or time.monotonic() > deadline:
                tail = log.read_text(errors="replace")[-2000:]
                raise BenchError(f"{command[0]} did not start:\n{tail}")
            time.sleep(0.1)
        yield process.pid
    finally:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, stop)
            process.wait(15)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def answers(port: int) -> bool:
    try:
        with socket.create_connection(("127.0.0.1", port), timeout=5) as probe:
            probe.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
            return probe.recv(4096).startswith((b"HTTP/1.1 200", b"HTTP/1.0 200"))
    except OSError:
        return False


@contextlib.contextmanager
def scratch_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="placement-bench-") as scratch:
        Path(scratch, "state").mkdir()
        yield Path(scratch)


@contextlib.contextmanager
def target_server(
    template: str, scratch: Path, ports: Sequence[int], timeout: float, name: str = "target"
) -> Iterator[Server]:
    """Serve the state in a scratch directory, which outlives the server."""
    port = free_port(ports)
    command = [
        word.replace("{port}", str(port)).replace("{dir}", str(scratch / "state"))
        for word in shlex.split(template)
    ]
    with daemon(command, scratch / "log", lambda: answers(port)) as pid:
        yield Server(name, f"http://127.0.0.1:{port}", [pid], timeout)
