"""The cases for any Neutron, on the real one. Hosts are simulated."""

import pytest

from tests.support.neutron_cases import Cases, Neutron, site  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.anyio, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def web(cloud):
    for host in ("h1", "h2"):
        cloud.add_agent(host)
    cloud.add_agent("h2", "NIC Switch agent", device_mappings={"physnet0": ["ens5"]})
    if not cloud.keystone.get("/projects", params={"name": "web"}).json()["projects"]:
        cloud.add_user("web", "member")
    return cloud.project_id("web")


@pytest.fixture
def neutron(cloud, web):
    admin, entry = cloud.neutron_as("service"), cloud.cloud_entry("service")
    yield (neutron := Neutron(admin, entry, web, cloud.project_id("other")))
    neutron.clear()


class TestTheRealNeutron(Cases):
    pass
