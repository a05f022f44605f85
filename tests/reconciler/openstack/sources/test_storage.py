"""Glance and Cinder as sources, on stand-ins. tests/services runs the same cases on real ones."""

import asyncio

import pytest
from msgspec.structs import replace

from moorage_reconciler.instances import relay
from moorage_reconciler.instances.sources import Asker, keystone_token
from moorage_reconciler.model.errors import Unavailable
from moorage_reconciler.model.token import Caller
from moorage_reconciler.openstack.sources.cinder import CinderVolumes
from moorage_reconciler.openstack.sources.glance import GlanceImages
from tests.support.cinder import PROJECT
from tests.support.launching import INSTANCES, TENANT
from tests.support.storage_cases import (  # noqa: F401
    CONTENT,
    CinderCases,
    GlanceCases,
    account,
    asker,
    assert_free,
    clouds,
    fetch,
    refusal,
    site,
)
from tests.support.storage_cloud import StorageCloud

# ruff: noqa: F811
pytestmark = pytest.mark.anyio


@pytest.fixture
def storage():
    with StorageCloud() as cloud:
        yield cloud


def fail(storage, service, status, times=10**6, when=lambda request: True):
    left = iter(range(times))

    def intercept(request, answer):
        is_hit = request.service == service and when(request) and next(left, None) is not None
        return (status, None) if is_hit else answer()

    storage.intercept = intercept


class TestGlance(GlanceCases):
    pass


class TestCinder(CinderCases):
    pass


@pytest.mark.parametrize("service", ["glance", "cinder"])
async def test_a_hiccup_is_ridden_out_and_a_service_that_is_down_gives_503(storage, site, service):
    volume = storage.add_volume("data")
    asked = {"image": storage.add_image("it", CONTENT, "web"), "volumes": [volume]}
    fail(storage, service, 503)
    answer = await site.ask(**asked)
    assert (answer.status_code, answer.json()["code"]) == (503, "SOURCE_UNAVAILABLE")
    assert (site.links, (await site.used())["instances"]) == ([], 0)
    assert_free(storage, volume)
    fail(storage, service, 503, times=2)
    assert (await site.launched(**asked))["status"] == "ACTIVE"


async def test_a_cinder_that_is_too_old_is_named_in_the_log(storage, site, capsys):
    storage.cinder.version = "3.66"
    assert (await site.ask(volumes=[storage.add_volume("data")])).status_code == 503
    assert "does not offer Cinder's API version 3.67" in capsys.readouterr().out


async def test_what_has_no_hash_or_is_encrypted_is_refused(storage, account):
    unhashed = storage.add_image("it", CONTENT, "web", os_hash_algo=None, os_hash_value=None)
    assert "has no SHA-512" in await refusal(GlanceImages(account), Asker("web"), unhashed)
    storage.cinder.volumes[id := storage.add_volume("it")]["encrypted"] = True
    assert "is encrypted" in await refusal(CinderVolumes(account), Asker("web"), id)


async def test_only_hosts_that_say_so_get_such_a_guest(storage, site):
    volume, host = storage.add_volume("data", "iscsi", content=CONTENT), site.hosts["h1"]
    id = (await site.launched())["id"]
    host.tree = replace(host.tree, abilities=("volumes", "share-volumes"))
    await host.sync(site.http)
    image = storage.add_image("it", CONTENT, "web")
    for asked, what in (({"image": image}, "from Glance"), ({"volumes": [volume]}, "iSCSI volume")):
        assert what in (await site.launched(**asked))["fault"]["message"]
    answer = await site.http.post(f"{INSTANCES}/{id}/attach", json={"volume": volume})
    assert answer.json()["code"] == "HOST_UNABLE"
    assert_free(storage, volume)


async def test_a_connection_of_another_kind_fails_the_launch(storage, site):
    storage.cinder.connection_info = {"driver_volume_type": "nvmeof"}
    volume = storage.add_volume("root", "iscsi", content=CONTENT)
    view = await site.launched(volumes=[volume])
    assert "volume root: it is served by nvmeof" in view["fault"]["message"]
    assert_free(storage, volume)


async def test_a_volume_is_given_back_only_when_its_guest_is_gone(storage, site):
    volume = storage.add_volume("root", content=CONTENT)
    id = (await site.launched(volumes=[volume]))["id"]
    writes = sum(each.is_write for each in storage.requests)
    await site.kill("h1")
    await site.delete(id)
    await site.wait(3000)
    assert site.steps_stored() == [None]
    assert sum(each.is_write for each in storage.requests) == writes
    fail(storage, "cinder", 500, times=3, when=lambda request: request.method == "DELETE")
    await site.revive("h1")
    await site.work_until(id, lambda view: view is None)
    assert_free(storage, volume)


@pytest.mark.parametrize("status", ["attached", "attaching"])
async def test_a_restored_detach_leaves_a_volume_that_was_attached_again(storage, site, status):
    volume, backup = storage.add_volume("data"), {}
    id = (await site.launched(volumes=[], image=storage.add_image("it", CONTENT, "web")))["id"]

    def intercept(request, answer):
        if request.method == "DELETE" and not backup and site.links[0].is_ending:
            backup.update(site.store.records)
        return answer()

    storage.intercept = intercept
    for action in ("attach", "detach", "attach"):
        answer = await site.http.post(f"{INSTANCES}/{id}/{action}", json={"volume": volume})
        answer.raise_for_status()
        await site.work_until(id, lambda view: "action" not in view)
    (in_use,) = storage.attachments_of(volume)
    in_use["status"] = status  # The guest has the disk before Cinder is told so.
    await site.restart(backup)
    await site.work_until(id, lambda view: "action" not in view)
    assert storage.attachments_of(volume) == [in_use]
    assert [each["kind"] for each in (await site.heal())["findings"]] == ["stray_attachment"]


async def test_a_token_that_glance_forbids_is_not_told_to_try_again(storage, account):
    image, caller = storage.add_image("it", CONTENT, "web"), Asker("web", storage.token("web"))
    fail(storage, "glance", 403)
    for ref in (image, "it"):
        assert "does not let this token" in await refusal(GlanceImages(account), caller, ref)
    with pytest.raises(Unavailable):  # The operator has to see to the service account.
        await GlanceImages(account).find(Asker("web"), image)


async def test_a_token_that_cinder_forbids_is_not_told_to_try_again(storage, account):
    caller = Asker("tenant", storage.token("web"))
    volume, cinder = storage.add_volume("it"), CinderVolumes(account)
    fail(storage, "cinder", 403, when=lambda asked: asked.headers["X-Auth-Token"] == caller.token)
    for ref in (volume, "it"):
        said = await refusal(cinder, caller, ref)
        assert said == f"Cinder does not let this token look for volume {ref!r}"
    fail(storage, "cinder", 403, when=lambda asked: asked.headers["X-Auth-Token"] != caller.token)
    with pytest.raises(Unavailable):
        await cinder.find(caller, volume)


async def test_a_volume_that_was_deleted_by_force_holds_nothing_up(storage, site):
    id = (await site.launched(volumes=[storage.add_volume("root", content=CONTENT)]))["id"]
    storage.cinder.volumes.clear()
    await site.deleted(id)


async def test_the_relay_is_for_hosts_and_serves_only_so_many(storage, site, monkeypatch):
    monkeypatch.setattr(relay, "MOST_AT_ONCE", 1)
    await site.create(image=(id := storage.add_image("it", CONTENT, "web")))
    query = {"hostId": site.hosts["h1"].host_id}
    answer = await site.http.get(f"/v1/sync/images/{id}", params=query, headers=TENANT)
    assert answer.status_code == 403
    answers = await asyncio.gather(*(fetch(site, "h1", id) for _ in range(2)))
    assert sorted(each.status_code for each in answers) == [200, 429]
    fail(storage, "glance", 502)
    assert (await fetch(site, "h1", id)).status_code == 503
    fail(storage, "glance", 502, times=0)
    assert (await fetch(site, "h1", id)).content == CONTENT


async def test_cinder_is_told_which_attachment_a_guest_has(storage, site):
    volume = storage.add_volume("root", content=CONTENT)
    id = (await site.launched(volumes=[volume]))["id"]
    path = f"/compute/v2.1/servers/{id}/os-volume_attachments/{volume}"
    owner = {"X-Auth-Token": storage.token("web")}
    answer = (await site.http.get(path, headers=owner)).json()["volumeAttachment"]
    assert answer["attachment_id"] == storage.attachments_of(volume)[0]["id"]
    assert (await site.http.get(path, headers={"X-Auth-Token": "forged"})).status_code == 401
    await site.deleted(id)
    assert (await site.http.get(path, headers=owner)).status_code == 404


async def test_a_volume_that_has_gone_to_another_project_meanwhile_is_not_taken(storage, site):
    volume = storage.add_volume("root", content=CONTENT)
    fail(storage, "cinder", 503, when=lambda request: request.is_write)
    id = (await site.ask(volumes=[volume])).json()["id"]
    await site.until(id, lambda view: "no answer" in (view.get("note") or ""))
    storage.cinder.volumes[volume][PROJECT] = "another"
    fail(storage, "cinder", 503, times=0)
    view = await site.work_until(id, lambda view: view["status"] != "BUILD")
    assert view["fault"]["message"].endswith("it is another project's by now.")
    assert_free(storage, volume)


def test_the_callers_token_is_taken_from_any_header_that_keystone_takes():
    caller = Caller("me", "web", frozenset(), credentials={})
    for header in (b"x-auth-token", b"x-storage-token"):
        assert keystone_token(caller, {header: b"it"}) == "it"
