"""Captures of real machines, which lie beside the checkout and not in it."""

import tarfile
from pathlib import Path

import pytest

HOSTS = Path(__file__).resolve().parents[3] / "shared/hosts"

needs_captures = pytest.mark.skipif(not HOSTS.is_dir(), reason=f"no host captures in {HOSTS}")


def unpack(archive, directory):
    """Unpack a tarball, or the capture of that name, and return the directory for `--root`."""
    with tarfile.open(HOSTS / f"{archive}.tar.gz" if isinstance(archive, str) else archive) as tar:
        safely = {"filter": "data"} if hasattr(tarfile, "data_filter") else {}
        tar.extractall(directory, **safely)
    return Path(directory)
