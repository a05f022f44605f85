import re

import pytest

from moorage_common.errors import ApiError
from moorage_reconciler.hosts import metrics
from tests.support.agents import SimAgent
from tests.support.launching import Site
from tests.support.ledgers import uuid_of

pytestmark = pytest.mark.anyio


async def troubles(site):
    text = (await site.http.get("/metrics")).text
    named = re.findall(r'^moorage_host_trouble{host="(.*)",trouble="(\w+)"} 1.0', text, re.M)
    left = re.findall(r'^moorage_host_trouble_unnamed{trouble="(\w+)"} ([1-9]\d*)', text, re.M)
    return named, left


async def test_so_many_hosts_in_trouble_are_named_and_the_rest_are_counted(monkeypatch):
    monkeypatch.setattr(metrics, "MOST_NAMED", 2)
    async with Site() as site:
        for name in ("e", "d", 'c"}', "b", "a"):
            await site.host(name)
        assert await troubles(site) == ([], [])
        site.clock.advance(3600)
        await site.hosts["a"].sync(site.http)
        twin = SimAgent("a", host_id=uuid_of("twin"))
        with pytest.raises(ApiError):
            await twin.sync(site.http)
        named = [("b", "silent"), (r"c\"}", "silent"), ("a", "conflict")]
        assert await troubles(site) == (named, [("silent", "2")])
