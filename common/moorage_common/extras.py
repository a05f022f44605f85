"""Keeping processes small and quick to start."""

import sys

_UNUSED = ("httpx._main", "trio", "zstandard", "brotli", "h2")


def leave_out_extras(*more: str) -> None:
    """Call before importing httpx and structlog, which load every extra that they can find."""
    for module in (*_UNUSED, *more):
        sys.modules.setdefault(module, None)  # type: ignore[arg-type]
