"""Keeping the daemon small: on a hypervisor, its memory comes out of the guests'."""

import contextlib
import ctypes
import importlib

from moorage_agent.gaps import Unreadable
from moorage_common.extras import leave_out_extras

_M_ARENA_MAX = -8  # From glibc's malloc.h. Other C libraries lack these calls, and need neither.

_libc = ctypes.CDLL(None)


def stay_small(with_libvirt: bool) -> None:
    """Call before importing the rest of the agent."""
    leave_out_extras("anyio", "rich")
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)  # Or each thread keeps a heap that cannot be trimmed.
    if with_libvirt:
        # Loading the binding leaves megabytes of holes in the heap, which later imports can fill.
        with contextlib.suppress(Unreadable):
            importlib.import_module("moorage_agent.virt.connection")


def release_free_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
