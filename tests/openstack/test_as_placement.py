"""A real Nova with Moorage as its Placement, then the way back, then the cut-over."""

import httpx
import pytest

from tests.support.nova import NEEDS
from tests.support.server import Server
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

LARGE = {"VCPU": 4, "MEMORY_MB": 4096, "DISK_GB": 40}


def reconciler(services, name, url):
    server = Server(
        services.directory / name, "--keystone-config", services.placement_conf, auth="keystone"
    )
    listen_at(server, url)
    return server


def listen_at(server, url):
    server.url = server.http.base_url = url
    server.port = httpx.URL(url).port


@pytest.fixture(scope="module")
def placement(keystone_only):
    with reconciler(
        keystone_only.services, "first", keystone_only.services.placement_url
    ) as server:
        yield server


@pytest.fixture(scope="module")
def real(keystone_only, placement):
    keystone_only.services.start_nova()
    keystone_only.add_flavors()
    return keystone_only


def assert_clean(real, moorage):
    audit = real.services.nova_manage("placement", "audit", "--verbose")
    assert audit.returncode == 0, audit.stdout + audit.stderr
    assert moorage("heal")[0] == 0


def assert_holds(real, server, amounts):
    assert real.held(server) == {real.host_of(server): amounts}
    migration = real.migration_of(server)["uuid"]
    until(lambda: not real.held(migration), "the source to be released")


def test_nova_runs_a_servers_whole_life(real, moorage):
    assert real.providers().keys() == {"h1", "h2", "h3"}
    server, bystander = real.boot("vm"), real.boot("bystander")
    assert real.held(server) == {real.host_of(server): NEEDS}
    for ending, amounts in (("revertResize", NEEDS), ("confirmResize", LARGE)):
        source = real.host_of(server)
        real.act(server, {"resize": {"flavorRef": "large"}}, "VERIFY_RESIZE")
        assert real.held(real.migration_of(server)["uuid"]) == {source: NEEDS}
        real.act(server, {ending: None}, "ACTIVE")
        assert_holds(real, server, amounts)

    source = real.host_of(server)
    real.act(server, {"migrate": None}, "VERIFY_RESIZE")
    real.act(server, {"confirmResize": None}, "ACTIVE")
    assert real.host_of(server) != source
    assert_holds(real, server, LARGE)
    real.act(server, {"os-migrateLive": {"host": source, "block_migration": "auto"}}, "ACTIVE")
    assert real.host_of(server) == source
    assert_holds(real, server, LARGE)
    assert_clean(real, moorage)

    real.delete(server)
    assert real.held(bystander) == {real.host_of(bystander): NEEDS}
    assert_clean(real, moorage)


def test_the_way_back_and_the_cut_over(real, placement, moorage):
    services = real.services
    server = real.boot("traveller")

    services.start_placement(url=services.spare_url)
    assert moorage("export", cloud="spare", env=placement.env)[0] == 0
    placement.stop()
    services.stop("placement")
    services.start_placement()
    real.act(server, {"resize": {"flavorRef": "large"}}, "VERIFY_RESIZE")
    assert_clean(real, moorage)

    with reconciler(services, "second", services.spare_url) as second:
        assert moorage("import", env=second.env)[0] == 0
        services.stop("placement")
        second.stop()
        listen_at(second, services.placement_url)
        second.start()
        real.act(server, {"confirmResize": None}, "ACTIVE")
        assert_holds(real, server, LARGE)
        real.delete(real.boot("newcomer"))
        assert_clean(real, moorage)

        tenant, unseen = real.token("tenant"), real.token("admin")
        assert second.http.get("/traits", headers={"X-Auth-Token": tenant}).status_code == 403
        services.stop("keystone")
        assert second.http.get("/traits", headers={"X-Auth-Token": unseen}).status_code == 503
        assert second.http.get("/v1/export").status_code == 200
