import pytest

from tests.agent.harness import TOKEN
from tests.agent.launch.orders import OrderServer
from tests.support.builders import Builder, remove_domains
from tests.support.images import ImageServer
from tests.support.libvirtd import Libvirtd


@pytest.fixture(scope="package")
def libvirtd():
    with Libvirtd() as running:
        yield running


@pytest.fixture
def images():
    with ImageServer() as running:
        yield running


@pytest.fixture
def orders():
    with OrderServer() as running:
        yield running


@pytest.fixture
def builder(libvirtd, orders):
    """Not started yet."""
    env = {"MOORAGE_URL": orders.url, "MOORAGE_TOKEN": TOKEN}
    try:
        with Builder(
            libvirtd, env, config='layout = "flat"', launch="parallel_builds = 2"
        ) as agent:
            yield agent
    finally:
        remove_domains(libvirtd)
