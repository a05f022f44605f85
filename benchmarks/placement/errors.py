"""How a benchmark fails, and its remarks on the way."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Callable


class BenchError(Exception):
    """A server answered wrongly, or the benchmark could not run."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise BenchError(message)


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def exit_status(benchmark: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Unwind, so that servers stop.
    try:
        return benchmark(args)
    except (BenchError, OSError) as error:
        note(str(error))
        print("FAILED", (str(error) or repr(error)).splitlines()[0][:200])
        return 2
