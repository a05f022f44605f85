"""The programs of earlier releases, out of this clone's history."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

RELEASES = {"0001": "3d61944"}
"""By the format that each stores."""
_PACKAGES = ("common", "agent", "reconciler")


def python_of(commit, directory):
    """A command to which `-m MODULE` can be added."""
    command = ["git", "-C", Path(__file__).parents[2], "archive", commit, *_PACKAGES]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone that has the commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(directory, filter="data")
    path = ":".join(str(directory / each) for each in _PACKAGES)
    return ["/usr/bin/env", f"PYTHONPATH={path}", sys.executable]
