"""Random requests go to Moorage and to OpenStack Placement, and must get the same answers."""

import contextlib
import os
import re
import sqlite3
from collections import Counter

import pytest

from tests.support.placement_requests import CONSUMERS, PROVIDERS, Requests
from tests.support.server import Server
from tests.support.upstream import Upstream

SEED = int(os.environ.get("PLACEMENT_SEED", "1"))
REQUESTS = int(os.environ.get("PLACEMENT_REQUESTS", "700"))
HEADERS = ("content-type", "openstack-api-version", "allow", "cache-control", "location")

# Upstream lets its database word one error, and lists some names in the order of a hash table.
DATABASE_WORDS = re.compile("(Update conflict|No such trait\\(s\\)):.*", re.S)


@pytest.fixture
def servers(tmp_path):
    with Upstream(tmp_path / "upstream") as upstream, Server(tmp_path / "moorage") as moorage:
        yield upstream, moorage


def unordered(document):
    if isinstance(document, dict):
        return {key: unordered(value) for key, value in sorted(document.items())}
    if isinstance(document, list):
        return sorted(map(unordered, document), key=repr)
    return document


def answer(server, call):
    response = server.http.request(call.method, call.url, json=call.body, headers=call.headers)
    body = response.json() if response.content else None
    if response.is_error:
        (error,) = body["errors"]
        assert error.pop("request_id") == response.headers["x-openstack-request-id"]
        error["detail"] = sorted(re.findall(r"[^ ,']+", DATABASE_WORDS.sub(r"\1", error["detail"])))
    headers = {name: response.headers.get(name, "").removeprefix(server.url) for name in HEADERS}
    return response.status_code, headers, unordered(body)


def lay_ghosts(upstream):
    """Upstream keeps consumers that hold nothing and that its API cannot show. We never do."""
    with contextlib.closing(sqlite3.connect(upstream.directory / "placement.sqlite")) as db, db:
        db.execute("DELETE FROM consumers WHERE uuid NOT IN (SELECT consumer_id FROM allocations)")


def books(server):
    parts = ("", "/inventories", "/usages", "/traits", "/aggregates", "/allocations")
    paths = [f"/resource_providers/{uuid}{part}" for uuid in PROVIDERS for part in parts]
    paths += [f"/allocations/{uuid}" for uuid in CONSUMERS]
    responses = {path: server.http.get(path) for path in paths}
    return {path: unordered(it.json()) for path, it in responses.items() if it.is_success}


def test_random_requests_get_the_same_answers(servers):
    upstream, moorage = servers
    requests = Requests(SEED, lambda path: moorage.http.get(path).json())
    seen = Counter()
    for number in range(REQUESTS):
        call = requests.next()
        theirs = answer(upstream, call)
        assert answer(moorage, call) == theirs, f"request {number}: {call}"
        lay_ghosts(upstream)
        seen[call.method, call.url.split("/")[1], theirs[0]] += 1
    assert books(moorage) == books(upstream)
    for method, path in ("PUT", "allocations"), ("POST", "allocations"), ("POST", "reshaper"):
        assert all(seen[method, path, status] for status in (204, 400, 409)), seen
