"""An image's way from Glance's stand-in, through a real reconciler, into an agent's cache."""

import asyncio
import functools
import json

import httpx
import pytest

from moorage_agent.config import AgentLaunchConfig
from moorage_agent.launch import downloads
from moorage_agent.launch.failures import NotAnywhere, NotHere
from moorage_agent.launch.storage import ImageCache
from moorage_common.client import Client
from tests.support.launching import SimBuilder
from tests.support.server import Server
from tests.support.storage_cloud import StorageCloud
from tests.support.tenant import Tenant

CONTENT = bytes(range(256)) * 8192


async def first_order(server, image):
    host = SimBuilder("h1")
    options = {"base_url": server.url, "headers": server.http.headers, "trust_env": False}
    async with httpx.AsyncClient(**options) as http, asyncio.timeout(120):
        await host.sync(http)
        Tenant(server).add("flavors", name="small", vcpus=1, ramMb=32)
        Tenant(server).create(flavor="small", image=image)
        while not (orders := await host.orders(http)):
            await asyncio.sleep(0.01)
    return host.host_id, orders[0]


def test_a_download_rides_out_trouble_and_ends_for_good_causes(tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "_RETRY_SECONDS", (0.01, 0.01))
    monkeypatch.setattr(downloads, "asked_delay", lambda _: 0.0)
    monkeypatch.setenv("OS_CLIENT_CONFIG_FILE", str(clouds := tmp_path / "clouds.yaml"))
    with StorageCloud() as cloud:
        clouds.write_text(json.dumps({"clouds": {"it": cloud.cloud_entry("service")}}))
        with Server(tmp_path, config='[sources]\ncloud = "it"\nimages = "glance"') as server:
            host, order = asyncio.run(first_order(server, cloud.add_image("it", CONTENT, "demo")))

            def fetch(*answers, host=host, **config):
                left = iter(answers)
                cloud.intercept = lambda _, answer: next(left, None) or answer()
                relay = downloads.RelayClient(
                    functools.partial(Client, server.url, server.token), host
                )
                cache = ImageCache(tmp_path / "cache", AgentLaunchConfig(**config), relay)
                return cache.get(order.guest.image, tmp_path, lambda: None).path

            with pytest.raises(NotAnywhere, match="has the SHA-512"):
                fetch((200, b"something else"))
            with pytest.raises(NotAnywhere, match="no longer has"):
                fetch((204, None))
            with pytest.raises(NotHere, match="no order"):
                fetch(host=order.instance)
            with pytest.raises(NotHere, match="max_image_gb"):
                fetch(max_image_gb=0.001)
            half = 200, CONTENT[: 1 << 20], {"Content-Length": len(CONTENT), "Connection": "close"}
            assert fetch((403, None), half).read_bytes() == CONTENT
    log = server.log.read_text()
    assert "a download broke off" in log and "Traceback" not in log
