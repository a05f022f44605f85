"""The cases for any Glance and Cinder, on the real ones. Hosts are simulated."""

import asyncio
import functools
import socket

import httpx
import pytest

from moorage_reconciler.app.http import serving
from tests.support.storage_cases import (  # noqa: F401
    CONTENT,
    CinderCases,
    GlanceCases,
    account,
    asker,
    assert_free,
    clouds,
    site,
)

pytestmark = [pytest.mark.slow, pytest.mark.anyio, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def storage(cloud):
    cloud.need_user("web")
    return cloud


class TestTheRealGlance(GlanceCases):
    pass


class TestTheRealCinder(CinderCases):
    pass


async def test_cinder_asks_moorage_and_keeps_the_owner_from_cutting_a_guest_off(storage, site):  # noqa: F811
    volume = storage.add_volume("root", "nfs", "web", CONTENT)
    id = (await site.launched(volumes=[volume]))["id"]
    (attachment,) = storage.attachments_of(volume)
    delete = functools.partial(storage.cinder_as("web").delete, f"/attachments/{attachment['id']}")
    listener = socket.create_server(("127.0.0.1", httpx.URL(storage.services.nova_url).port))
    async with serving(site.http._transport.app, listener, None):
        assert (await asyncio.to_thread(delete)).status_code == 409
        await site.deleted(id)
    assert_free(storage, volume)
