"""The reconciler's time."""

import time
from collections.abc import Callable

Clock = Callable[[], float]
"""Seconds since the epoch."""


def steady_clock() -> Clock:
    """The wall time at start plus the time elapsed, so that no clock step ends a grace period."""
    offset = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return lambda: offset + time.clock_gettime(time.CLOCK_BOOTTIME)
