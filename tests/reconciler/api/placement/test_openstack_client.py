import json

import pytest
from openstack.connection import Connection
from openstack.exceptions import ConflictException

from tests.support.ledgers import uuid_of
from tests.support.server import Server, run

HOST, GUEST = uuid_of("host"), uuid_of("guest")


def openstack(server, command, token=None, mount=""):
    options = ["--os-auth-type", "admin_token", "--os-token", token or server.token]
    options += ["--os-endpoint", server.url + mount]
    return run("openstack", *options, *command.split(), env={"no_proxy": "*"})


def rows(server, command, **options):
    done = openstack(server, f"{command} -f json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_openstack_client_keeps_the_books_with_a_token(tmp_path):
    with Server(tmp_path, auth="token") as server:
        assert rows(server, f"resource provider create host --uuid {HOST}")["generation"] == 0
        rows(server, f"resource provider inventory set {HOST} --resource VCPU=8")
        (candidate,) = rows(server, "allocation candidate list --resource VCPU=6")
        assert candidate["resource provider"] == HOST
        claim = f"resource provider allocation set {GUEST} --project-id p --user-id u"
        claim += " --os-placement-api-version 1.38 --consumer-type INSTANCE"
        rows(server, f"{claim} --allocation rp={HOST},VCPU=6")

        refused = openstack(server, f"{claim} --allocation rp={HOST},VCPU=9")
        assert "would exceed the capacity" in refused.stderr
        usage = rows(server, f"resource provider usage show {HOST}", mount="/placement")
        assert usage == [{"resource_class": "VCPU", "usage": 6}]
        stranger = openstack(server, "resource provider list", token="wrong")
        assert "the token is not valid" in stranger.stderr


@pytest.mark.filterwarnings("ignore:Support for InfluxDB")
def test_openstacksdk_discovers_the_version_and_manages_a_provider(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with Server(tmp_path, auth="token") as server:
        auth = {"endpoint": f"{server.url}/placement", "token": server.token}
        placement = Connection(auth_type="admin_token", auth=auth).placement
        assert placement.get_endpoint_data().max_microversion == (1, 39)
        host = placement.create_resource_provider(name="host", id=HOST)
        child = placement.create_resource_provider(name="gpu", parent_provider_id=HOST)
        assert placement.get_resource_provider(child.id).root_provider_id == HOST
        placement.create_resource_provider_inventory(
            child, "PGPU", resource_provider_generation=0, total=2
        )
        assert [each.id for each in placement.resource_providers(resources="PGPU:2")] == [child.id]
        with pytest.raises(ConflictException, match="It has child resource providers"):
            placement.delete_resource_provider(host)
