import pytest

from tests.agent.harness import SyncServer
from tests.support.sysfs import FakeHost


@pytest.fixture
def bare(tmp_path):
    return FakeHost(tmp_path / "host")


@pytest.fixture
def host(bare):
    return bare.two_nodes()


@pytest.fixture
def server():
    with SyncServer() as running:
        yield running
