import contextlib
import os

import pytest

from tests.openstack.peer.services import Services
from tests.openstack.peer.without_nova import Cloud, start


@pytest.fixture(scope="session")
def cloud(tmp_path_factory):
    """Earlier tests and runs leave things in it, so a test looks only at what it has made."""
    running = os.environ.get("TEST_SERVICES")
    with Services(running or tmp_path_factory.mktemp("cloud")) as services:
        if not running:
            start(services)
        with contextlib.closing(Cloud(services)) as admin:
            yield admin
