"""The daemon's waiting: for events, the timer or a reload."""

import contextlib
import math
import queue
import time

from moorage_common.systemd import notify, watchdog_seconds

_QUIET_SECONDS = 0.2
_LONGEST_DEBOUNCE_SECONDS = 1.0


class Wakeup:
    """Turns a burst of events into one scan.

    systemd's watchdog is fed only from here, so an agent that is stuck anywhere else is restarted.
    """

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()  # Safe in a signal handler.
        self._reload = False

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def ask_to_reload(self) -> None:
        self._reload = True
        self.ring()

    def take_reload(self) -> bool:
        asked, self._reload = self._reload, False
        return asked

    def wait(self, seconds: float) -> None:
        """Return when the time is up, or when events have come and then paused."""
        if not self._rang_before(time.monotonic() + seconds):
            return
        latest = time.monotonic() + _LONGEST_DEBOUNCE_SECONDS
        while self._rang_before(min(latest, time.monotonic() + _QUIET_SECONDS)):
            pass

    def back_off(self, seconds: float) -> None:
        """Events do not cut this short, or a busy host would not back off."""
        deadline = time.monotonic() + seconds
        while not self._reload and self._rang_before(deadline):
            pass

    def _rang_before(self, deadline: float) -> bool:
        longest = (watchdog_seconds() or math.inf) / 4
        while (left := deadline - time.monotonic()) > 0:
            notify("WATCHDOG=1")
            with contextlib.suppress(queue.Empty):
                self._rings.get(timeout=min(left, longest))
                return True
        return False
