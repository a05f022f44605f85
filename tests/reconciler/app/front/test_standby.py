"""A standby takes any request, and its caller cannot tell it from the active reconciler."""

import contextlib
import socket
import uuid

import pytest
from prometheus_client.parser import text_string_to_metric_families

from moorage_common.errors import ApiError
from moorage_common.local import announce
from moorage_reconciler.cli.cloud.heal import _witnesses
from tests.support.claims import add_provider, claim, holders
from tests.support.server import Server, run
from tests.support.waiting import until


@pytest.fixture(scope="module")
def pair(postgres, tmp_path_factory):
    directory, database = tmp_path_factory.mktemp("pair"), postgres.new_database()
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("XDG_STATE_HOME", str(directory))
        active, standby = (
            stack.enter_context(
                Server(directory / name, "--database", database, auth="token", config="drain = 0")
            )
            for name in "ab"
        )
        standby.http.headers["X-Auth-Token"] = active.token
        yield active, standby


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").raise_for_status().text)
    samples = (sample for family in families for sample in family.samples)
    return {"/".join([each.name, *each.labels.values()]): each.value for each in samples}


def forwarded(server):
    return metrics(server)["moorage_forwarded_total/answered"]


def test_the_probes_and_metrics_tell_the_roles_apart(pair):
    def probed(server):
        paths = ("/healthz", "/", "/placement", "/servingz", "/readyz")
        return [server.http.get(path).status_code for path in paths]

    assert list(map(probed, pair)) == [[200] * 5, [200, 200, 200, 200, 503]]
    assert [each.http.get("/servingz").text for each in pair] == ["active\n", "standby\n"]
    active, standby = map(metrics, pair)
    assert (active["moorage_active"], standby["moorage_active"]) == (1, 0)
    assert standby["moorage_serving"] == 1
    assert "moorage_providers" in active.keys() - standby.keys()  # Or every alert fires twice.


def test_a_command_on_a_standby_that_was_never_active_says_how_to_get_a_token(pair):
    active, standby = pair
    advice = "moorage token create NAME --policy admin"
    with announce(standby.url, standby.state_dir / "admin.token"):  # As if it ran here alone.
        assert advice in run("moorage", "hosts").stderr
        checks = run("moorage", "doctor", "reconciler", "--state-dir", standby.state_dir, "--json")
        assert "stands by" in checks.stdout and advice in checks.stdout
        with pytest.raises(ApiError, match=advice):  # A cloud's heal must not go on without them.
            _witnesses(None)
        token = active.moorage(*advice.split()[1:]).stdout.strip()
        assert run("moorage", "hosts", env={"MOORAGE_TOKEN": token}).returncode == 0


def test_reads_are_answered_here_and_have_the_last_write(pair):
    active, standby = pair
    host, granted, before = add_provider(active.http, "read", VCPU=20), {}, forwarded(standby)
    search = f"/placement/allocation_candidates?resources=VCPU:1&in_tree={host}"
    for _ in range(20):
        assert standby.http.get(search).json() == active.http.get(search).json()
        granted[claim(active.http, host, VCPU=1)[0]] = {"VCPU": 1}
        assert holders(standby.http, host) == granted
    assert standby.http.get(search).json()["allocation_requests"] == []
    assert active.http.post("/v1/flavors", json={"name": "s", "vcpus": 1, "ramMb": 64}).is_success
    assert standby.http.get("/v1/flavors/s").json() == active.http.get("/v1/flavors/s").json()
    assert forwarded(standby) == before


def test_a_token_has_the_same_rights_from_its_making_to_its_revocation(pair):
    active, standby = pair
    wanted = {"principal": "ci", "project": "web", "policy": "member"}
    token = standby.http.post("/v1/tokens", json=wanted).raise_for_status().json()
    paths = ("/v1/whoami", "/v1/tokens", "/v1/hosts", "/resource_providers", "/metrics")

    def statuses(server):
        headers = {"X-Auth-Token": token["token"]}
        return [server.http.get(path, headers=headers).status_code for path in paths]

    assert statuses(standby) == statuses(active) == [200, 403, 403, 403, 403]
    active.http.delete(f"/v1/tokens/{token['id']}").raise_for_status()
    assert statuses(standby) == [401] * 5


@pytest.mark.parametrize(
    ("method", "path", "options"),
    [
        ("GET", "/v1/openapi.json", {}),
        ("GET", "/v1/hosts/a%2Fb%20c?x=%26", {}),
        ("GET", "/v1/nothing", {}),
        ("HEAD", "/v1/hosts", {}),
        ("OPTIONS", "/resource_providers", {}),
        ("DELETE", "/placement/resource_classes/CUSTOM_NONE", {}),
        ("POST", "/resource_providers", {"content": b"{}"}),
        ("POST", "/v1/flavors", {"json": {"name": "x" * 100_000}}),
        ("POST", "/v1/flavors", {"content": b" " * (5 << 20)}),
        ("POST", "/v1/sync", {"content": b" " * 100_000, "headers": {"X-Auth-Token": "wrong"}}),
    ],
)
def test_the_answer_is_the_active_ones(pair, method, path, options):
    def answer(server):
        got = server.http.request(method, path, **options)
        id = got.headers.get("x-request-id") or got.headers["x-openstack-request-id"]
        names = sorted(name for name, _ in got.headers.multi_items())
        return got.status_code, names, got.text.replace(id, "")

    active, standby = pair
    assert answer(standby) == answer(active)


def test_a_location_keeps_the_callers_host_and_prefix(pair):
    _, standby = pair
    made = standby.http.post("/placement/resource_providers", json={"name": "located"})
    assert standby.http.get(made.headers["Location"]).json()["name"] == "located"
    assert made.headers["Location"].startswith(f"{standby.url}/placement/")


@pytest.mark.parametrize("chunked", [False, True])
def test_long_bodies_pass_in_both_directions(pair, chunked):
    _, standby = pair
    name, json = str(uuid.uuid4()), {"Content-Type": "application/json"}
    pieces = [b'{"name":', *[b" " * 50_000] * 15, b'"%s"}' % name.encode()]
    content = iter(pieces) if chunked else b"".join(pieces)
    made = standby.http.post("/resource_providers", content=content, headers=json)
    assert made.json()["name"] == name
    assert len(standby.http.get("/v1/openapi.json").json()["paths"]) > 50


def test_a_body_is_not_read_before_its_token_is_accepted(pair):
    with socket.create_connection(("127.0.0.1", pair[1].port), timeout=20) as caller:
        caller.sendall(b"POST /v1/sync HTTP/1.1\r\nContent-Length: 16000000\r\n\r\n")
        assert caller.recv(12) == b"HTTP/1.1 401"


def test_a_forwarded_request_goes_no_further_and_the_header_grants_nothing(pair):
    for server in pair:
        headers = {"Moorage-Forwarded-To": "someone"}
        made = server.http.post("/resource_providers", json={"name": "forged"}, headers=headers)
        assert made.status_code == 421
    assert pair[0].http.get("/resource_providers?name=forged").json()["resource_providers"] == []


def test_a_standby_that_cannot_reach_the_active_one_says_why(postgres, tmp_path):
    database, standby = ("--database", postgres.new_database()), Server(tmp_path / "b")
    standby.arguments += database
    wrong = ("--advertise", f"127.0.0.1:{standby.port}")
    with Server(tmp_path / "a", *database, *wrong) as active, standby:
        host = add_provider(active.http, "h1", VCPU=1)
        until(lambda: "set `advertise`" in standby.log.read_text(), "a warning")
        assert "another reconciler answers there" in standby.http.get("/servingz").text
        assert {standby.http.get(path).status_code for path in ("/", "/servingz")} == {503}
        assert metrics(standby)["moorage_serving"] == 0
        assert holders(standby.http, host) == {}
        refused = claim(standby.http, host, VCPU=1)[1]
        assert refused.status_code == 503 and "cannot reach the active" in refused.text
        assert standby.http.post("/v1/heal", json={}).json()["code"] == "STANDBY"
