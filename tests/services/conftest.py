import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from tests.openstack.peer.services import Services
from tests.openstack.peer.without_nova import Cloud, start


@pytest.fixture(scope="session")
def cloud():
    """Earlier tests and runs leave things in it, so a test looks only at what it has made."""
    with contextlib.ExitStack() as stack:
        if running := os.environ.get("TEST_SERVICES"):
            services = Services(running)
        else:
            # Not pytest's directory: QEMU's user must reach the share.
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            directory.chmod(0o711)
            start(services := stack.enter_context(Services(directory)))
        yield stack.enter_context(contextlib.closing(Cloud(services)))
