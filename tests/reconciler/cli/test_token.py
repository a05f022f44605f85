import json

import pytest

from tests.support.server import Server
from tests.support.waiting import until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), auth="token") as running:
        yield running


def status(server, secret, path):
    return server.http.get(path, headers={"X-Auth-Token": secret}).status_code


def test_a_token_works_until_it_is_revoked(server):
    made = json.loads(server.moorage("token", "create", "ci", "--project", "web", "--json").stdout)
    assert status(server, made["token"], "/usages?project_id=web") == 200
    for path in ("/usages?project_id=db", "/resource_providers", "/v1/tokens", "/metrics"):
        assert status(server, made["token"], path) == 403
    listed = server.moorage("token", "list").stdout
    assert made["id"] in listed and made["token"] not in listed
    assert server.moorage("token", "revoke", made["id"]).returncode == 0
    assert status(server, made["token"], "/usages?project_id=web") == 401


def test_a_monitors_token_reads_metrics_only_and_expires(server):
    lasting = server.moorage("token", "create", "prometheus", "--policy", "monitor").stdout.strip()
    assert [status(server, lasting, path) for path in ("/metrics", "/v1/tokens")] == [200, 403]
    brief = server.moorage("token", "create", "p", "--policy", "monitor", "--expires", "1s")
    until(lambda: status(server, brief.stdout.strip(), "/metrics") == 401, "the token to expire")


def test_no_policy_document_makes_an_administrator(server, tmp_path):
    policy = tmp_path / "policy.json"
    everything = {"effect": "allow", "actions": ["*"], "resources": ["*"]}
    policy.write_text(json.dumps({"statements": [everything]}), encoding="utf-8-sig")
    made = server.moorage("token", "create", "ci", "--project", "web", "--policy", policy)
    assert status(server, made.stdout.strip(), "/v1/tokens") == 403


def test_bad_input_lists_every_field(server):
    answer = server.http.post("/v1/tokens", json={"projct": "web", "expiresIn": "soon"})
    assert answer.status_code == 400
    assert {each["field"]: each["message"] for each in answer.json()["fields"]} == {
        "projct": "unknown key; did you mean 'project'?",
        "expiresIn": "expected a number, got 'soon'",
        "principal": "required, but missing",
    }
    assert "must belong to a project" in server.moorage("token", "create", "ci").stderr
