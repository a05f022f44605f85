"""Hearing that hardware changed. What changed is then read from sysfs, like everything else."""

import threading
from collections.abc import Callable
from typing import Any

from moorage_agent.gaps import Unreadable

_HARDWARE = {"cpu", "memory", "node", "pci", "mdev", "vhost-vdpa"}
_ALSO_VIRTUAL = {"net", "block"}  # Guests make and remove taps and loop devices all day.


def watch_devices(changed: Callable[[], None]) -> None:
    """Call back, from another thread, on each event that can change the tree."""
    try:
        import pyudev

        # The kernel's own events arrive even where udevd does not run.
        monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
        monitor.start()
    except (ImportError, OSError) as error:
        raise Unreadable(f"device events are not available: {error}") from error
    threading.Thread(target=_relay, args=[monitor, changed], name="udev", daemon=True).start()


def _relay(monitor: Any, changed: Callable[[], None]) -> None:
    while True:
        try:
            device = monitor.poll()
        except OSError:  # A burst overflowed the socket, so something certainly happened.
            changed()
            threading.Event().wait(1)
            continue
        if device is not None and _matters(device.subsystem, device.device_path):
            changed()


def _matters(subsystem: str, path: str) -> bool:
    return subsystem in _HARDWARE or (subsystem in _ALSO_VIRTUAL and "/virtual/" not in path)
