"""What has to hold with any Glance and Cinder. A module gives the cases a `storage` cloud.

Its project `web` is the one that a `Site` launches in. Hosts are simulated.
"""

import asyncio
import contextlib
import hashlib
import itertools
import json
from uuid import uuid4

import pytest
from msgspec.structs import replace

from moorage_common.wire.builds import AttachTask, Failure
from moorage_reconciler.instances import linker
from moorage_reconciler.instances.sources import Asker
from moorage_reconciler.model.errors import Invalid, Unauthenticated, Unavailable
from moorage_reconciler.openstack.clients import session
from moorage_reconciler.openstack.clients.clouds import find_cloud
from moorage_reconciler.openstack.config import SourcesConfig
from moorage_reconciler.openstack.sources.cinder import CinderVolumes
from moorage_reconciler.openstack.sources.cloud import Cloud
from moorage_reconciler.openstack.sources.glance import GlanceImages
from tests.support.launching import INSTANCES
from tests.support.linked_site import SMALLER, LinkedSite

BROKEN = Failure("spawning", "it broke", "no memory", elsewhere=True)
CONTENT = b"an image\n" * 512
WRITES_IN_A_LIFE = 13


def unique(name):
    return f"{name}-{uuid4().hex[:8]}"


@pytest.fixture
def clouds(storage, tmp_path, monkeypatch):
    monkeypatch.setattr(linker, "FIRST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(session, "RETRY_PAUSES", (0.0, 0.0))
    entries = {each: storage.cloud_entry(each) for each in ("service", "other")}
    (path := tmp_path / "clouds.yaml").write_text(json.dumps({"clouds": entries}))
    monkeypatch.setenv("OS_CLIENT_CONFIG_FILE", str(path))


@pytest.fixture
async def site(clouds):
    site, sources = LinkedSite(), SourcesConfig("service", images="glance", volumes="cinder")
    site.config = replace(site.config, sources=sources)
    async with site:
        yield site


@pytest.fixture
def account(clouds):
    with contextlib.closing(session.Session(find_cloud("service"))) as signed_in:
        yield Cloud(signed_in)


@pytest.fixture(params=["no token", "web", "admin"])
def asker(request, storage):
    """Whoever asks, the project gets the same."""
    if request.param == "no token":
        return Asker("web")
    return Asker(storage.project_id("web"), storage.token(request.param))


async def refusal(source, asker, ref):
    with pytest.raises(Invalid) as raised:
        await source.find(asker, ref)
    return str(raised.value)


async def problems(site, **asked):
    answer = await site.ask(**asked)
    assert answer.status_code == 400, answer.text
    return [(each["field"], each["message"]) for each in answer.json()["fields"]]


async def fetch(site, host, image):
    query = {"hostId": site.hosts[host].host_id}
    return await site.http.get(f"/v1/sync/images/{image}", params=query)


async def act(site, id, action, volume):
    answer = await site.http.post(f"{INSTANCES}/{id}/{action}", json={"volume": volume})
    assert answer.status_code == 202, answer.text
    return await site.work_until(id, lambda view: "action" not in view)


def where(storage, id):
    """Its status, the hosts that it is attached to, and how many attachments it has in all."""
    volume = storage.volume(id)
    hosts = [each["host_name"] for each in volume["attachments"]]
    return volume["status"], hosts, len(storage.attachments_of(id))


def assert_free(storage, id):
    assert (where(storage, id), storage.volume(id)["metadata"]) == (("available", [], 0), {})


def after_each_write(monkeypatch, then):
    """`then` is awaited with the number of the write, before Moorage hears the answer."""
    call, numbers = session.Session.call, itertools.count()

    async def counted(self, service, method, *arguments):
        answer = await call(self, service, method, *arguments)
        if method != "GET":
            await then(next(numbers))
        return answer

    monkeypatch.setattr(session.Session, "call", counted)
    return numbers


async def life(site, storage, volume):
    """A retry, a move and a delete."""
    await site.add_others(**SMALLER)
    site.hosts["h1"].failure = BROKEN
    id = (await site.launched(volumes=[volume]))["id"]
    assert where(storage, volume) == ("in-use", ["h2"], 1)
    assert (await site.moved(id))["host"] == "h1"
    assert where(storage, volume) == ("in-use", ["h1"], 1)
    await site.deleted(id)
    assert_free(storage, volume)


class GlanceCases:
    async def test_a_project_has_its_own_images_and_what_is_open_to_it(
        self, storage, account, asker
    ):
        glance, names = GlanceImages(account), {}

        def add(kind, user, **fields):
            names[kind] = unique(f"in:{kind}")  # Glance's filters have an operator `in:`.
            return storage.add_image(names[kind], CONTENT, user, **fields)

        ids = {"own": add("own", "web"), "public": add("public", "admin", visibility="public")}
        ids |= {each: add(each, "other") for each in ("accepted", "pending", "foreign")}
        ids["community"] = add("community", "other", visibility="community")
        for status in ("accepted", "pending"):
            storage.share_image(ids[status], "web", status)
        for kind in ("own", "public", "accepted"):
            assert (await glance.find(asker, names[kind])).id == ids[kind]
        for kind in ("community", "pending"):
            assert (await glance.find(asker, ids[kind].upper())).id == ids[kind]
        for ref in (names["community"], names["pending"], names["foreign"], ids["foreign"]):
            assert (await refusal(glance, asker, ref)).startswith(f"there is no image {ref!r}")

    async def test_a_name_is_found_on_any_page_and_as_it_is_typed(self, storage, account):
        glance, asker, name = GlanceImages(account), Asker("web"), unique("Debian")
        own = storage.add_image(name, CONTENT, "web")
        for user, content in [("other", CONTENT), ("web", None)] * 3:
            storage.add_image(name, content, user)
        storage.add_image(name, CONTENT, "admin", visibility="public")
        for typed in (name, f" {name.upper()} "):
            assert (await glance.find(asker, typed)).id == own
        assert name in (await refusal(glance, asker, name + "x")).partition(";")[2]
        storage.add_image(name, CONTENT, "web")
        assert (
            await refusal(glance, asker, name) == f"there are 2 images named {name!r}; give an ID"
        )

    @pytest.mark.parametrize(
        ("content", "fields", "why"),
        [
            (None, {}, "is queued, not active"),
            (CONTENT, {"disk_format": "vmdk"}, "is vmdk, and only qcow2 and raw"),
            (CONTENT, {"container_format": "ova"}, "has the container format ova"),
            (CONTENT, {"hw_tpm_version": "1.2"}, "has hw_tpm_version='1.2'"),
        ],
        ids=["queued", "vmdk", "ova", "tpm"],
    )
    async def test_an_image_that_cannot_be_used_is_refused(
        self, storage, account, content, fields, why
    ):
        id = storage.add_image("odd", content, "web", **fields)
        assert why in await refusal(GlanceImages(account), Asker("web"), id)

    async def test_what_an_image_needs_counts_in_scheduling(self, storage, site):
        needs = {"min_ram": 1024, "min_disk": 5, "trait:CUSTOM_FAST": "required"}
        id = storage.add_image("big", CONTENT, "web", hw_firmware_type="uefi", **needs)
        await site.flavor("tiny", ram=512, disk=1, specs={"trait:CUSTOM_FAST": "forbidden"})
        assert [each[1] for each in await problems(site, flavor="tiny", image=id)] == [
            "image 'big' needs 1024 MB of memory, and the flavor has 512",
            "image 'big' needs a disk of 5 GB, and the flavor has 1",
            "image 'big' contradicts the flavor on CUSTOM_FAST",
        ]
        for name, traits, uefi in (("h2", 1, 0), ("h3", 0, 1), ("h4", 1, 1)):
            assert (await site.launched(image=id))["fault"]["code"] == "NO_VALID_HOST"
            host = await site.host(name, traits=["CUSTOM_FAST"] * traits)
            host.tree = replace(host.tree, abilities=host.tree.abilities + ("uefi",) * uefi)
            await host.sync(site.http)
        view = await site.launched(image=id)
        assert (view["status"], view["host"]) == ("ACTIVE", "h4")
        await site.flavor("lean", ram=512)
        resize = await site.http.post(f"{INSTANCES}/{view['id']}/resize", json={"flavor": "lean"})
        assert "needs 1024 MB" in resize.json()["message"]

    async def test_only_a_host_with_an_order_gets_the_bytes(self, storage, site):
        content = bytes(range(256)) * 5000
        id, unordered = (storage.add_image("it", each, "web") for each in (content, CONTENT))
        await site.add_others(**SMALLER)
        instance = (await site.create(image=id))["id"]
        spec = (await site.first_order("h1")).guest.image
        assert (spec.url, spec.digest) == (
            f"/v1/sync/images/{id}",
            hashlib.sha512(content).hexdigest(),
        )
        assert (await fetch(site, "h1", id)).content == content
        for host, image in (("h2", id), ("h1", unordered)):
            assert (await fetch(site, host, image)).status_code == 403
        storage.remove_image(id)
        assert (await fetch(site, "h1", id)).json()["code"] == "NO_SUCH_IMAGE"
        await site.work_until(instance, lambda view: view["status"] == "ACTIVE")
        assert (await fetch(site, "h1", id)).status_code == 403


class CinderCases:
    async def test_a_project_has_only_its_own_volumes(self, storage, account, asker):
        cinder, name, foreign = CinderVolumes(account), unique("Data"), unique("foreign")
        own, theirs = (
            storage.add_volume(name, "iscsi", "web"),
            storage.add_volume(foreign, "nfs", "other"),
        )
        storage.add_volume(name, "nfs", "other")
        for ref in (name, f" {name.lower()}", own.upper()):
            volume = await cinder.find(asker, ref)
            assert (volume.id, volume.name, volume.pool) == (own, name, "iscsi")
        for ref in (foreign, theirs):
            assert (await refusal(cinder, asker, ref)).startswith(f"there is no volume {ref!r}")

    async def test_the_callers_own_token_has_to_do(self, storage, account):
        volume, project = storage.add_volume("data", "nfs", "web"), storage.project_id("web")
        image = storage.add_image("it", CONTENT, "web")
        for source, id in ((CinderVolumes(account), volume), (GlanceImages(account), image)):
            assert "there is no" in await refusal(
                source, Asker(project, storage.token("other")), id
            )
            with pytest.raises(Unauthenticated):
                await source.find(Asker(project, "expired"), id)

    async def test_an_account_that_sees_nothing_does_not_take_that_for_nothing(
        self, storage, clouds
    ):
        volume = storage.add_volume("data", "nfs", "web")
        asker = Asker(storage.project_id("web"), storage.token("web"))
        member = session.Session(find_cloud("other"))
        with contextlib.closing(member), pytest.raises(Unavailable):
            await CinderVolumes(Cloud(member)).find(asker, volume)

    async def test_all_that_is_wrong_comes_in_one_answer(self, storage, site):
        twin, (fc, taken) = (
            unique("twin"),
            (storage.add_volume("it", e, "web") for e in ("fc", "nfs")),
        )
        for _ in range(4):
            storage.add_volume(twin, "nfs", "web")
        storage.reserve_volume(taken, str(uuid4()))
        found = await problems(site, image=str(uuid4()), volumes=[fc, taken, twin])
        assert [(field, text.split("' ")[-1]) for field, text in found[1:]] == [
            ("volumes[0]", "is served by FC, and Moorage attaches only Ceph, iSCSI and NFS"),
            ("volumes[1]", "is reserved, not available"),
            ("volumes[2]", f"there are 4 volumes named {twin!r}; give an ID"),
        ]
        assert found[0][0] == "image" and site.links == []
        assert_free(storage, fc)

    async def test_a_boot_volume_asks_what_its_image_did(self, storage, site):
        blank, root = (storage.add_volume("it", "nfs", "web", each) for each in (None, CONTENT))
        assert await problems(site, volumes=[blank, root]) == [
            ("volumes[0]", "volume 'it' is not bootable, and there is no image")
        ]
        storage.set_image_metadata(root, hw_firmware_type="uefi", min_disk="100")
        view = await site.launched(volumes=[root, blank])
        assert "no available host can give a guest UEFI" in view["fault"]["message"]
        for each in (root, blank):
            assert_free(storage, each)

    async def test_a_data_volume_asks_nothing_of_what_its_image_did(self, storage, site):
        odd, root = (storage.add_volume("it", "nfs", "web", CONTENT) for _ in range(2))
        storage.set_image_metadata(odd, hw_mem_encryption="true")
        [(field, said)] = await problems(site, volumes=[odd, root])
        assert field == "volumes[0]" and "asks for encrypted memory" in said
        image = storage.add_image(unique("it"), CONTENT, "web")
        for asked in ({"volumes": [root, odd]}, {"image": image, "volumes": [odd]}):
            view = await site.launched(**asked)
            assert (view["status"], where(storage, odd)[0]) == ("ACTIVE", "in-use")
            for action, status in (("detach", "available"), ("attach", "in-use")):
                await act(site, view["id"], action, odd)
                assert where(storage, odd)[0] == status
            await site.deleted(view["id"])

    async def test_it_is_never_free_during_a_retry_or_a_move(self, storage, site, monkeypatch):
        volume, statuses = storage.add_volume("root", "iscsi", "web", CONTENT), []

        async def look(_):
            statuses.append(storage.volume(volume)["status"])

        after_each_write(monkeypatch, look)
        await life(site, storage, volume)
        assert len(statuses) == WRITES_IN_A_LIFE
        assert "available" not in statuses[1:-3]

    @pytest.mark.parametrize("point", range(WRITES_IN_A_LIFE))
    async def test_a_kill_after_any_write_changes_nothing(self, storage, site, monkeypatch, point):
        after_each_write(monkeypatch, lambda n: site.die() if n == point else asyncio.sleep(0))
        await life(site, storage, storage.add_volume("root", "iscsi", "web", CONTENT))
        assert site.kills == 1

    @pytest.mark.parametrize("point", range(3))
    async def test_a_delete_undoes_a_write_whose_answer_never_came(
        self, storage, site, monkeypatch, point
    ):
        volume, made = storage.add_volume("root", "nfs", "web", CONTENT), asyncio.Event()

        async def hang(number):
            if number == point:
                made.set()
                await asyncio.Event().wait()

        after_each_write(monkeypatch, hang)
        id = (await site.ask(volumes=[volume])).json()["id"]
        await made.wait()
        await site.delete(id)
        await site.restart()
        await site.work_until(id, lambda view: view is None)
        assert_free(storage, volume)

    async def test_a_volume_comes_and_goes_and_its_password_shows_nowhere(
        self, storage, site, capsys
    ):
        volume = storage.add_volume(name := unique("data"), "iscsi", "web")
        id = (await site.launched())["id"]
        view = await act(site, id, "attach", name)
        assert (view["volumes"], where(storage, volume)) == ([name], ("in-use", ["h1"], 1))
        (task,) = (e for e in site.hosts["h1"].tasks.values() if isinstance(e, AttachTask))
        remote, (attachment,) = task.volume.remote, storage.attachments_of(volume)
        assert remote.password == attachment["connection_info"]["auth_password"]
        assert remote.initiator.endswith(site.hosts["h1"].host_id)
        assert (await act(site, id, "detach", name))["lastAction"]["result"] == "success"
        assert_free(storage, volume)
        assert remote.password not in f"{view} {await site.events(id)} {capsys.readouterr()}"

    async def test_a_host_that_the_storage_refuses_is_passed_over(self, storage, site):
        volume = storage.add_volume("root", "iscsi", "web", CONTENT)
        await site.host("unzoned", storage="nfs", pool="nfs", cpus=64)
        id = (await site.launched(volumes=[volume]))["id"]
        events = await site.events(id)
        assert "does not let the host in" in str(events)
        assert where(storage, volume) == ("in-use", ["h1"], 1)
        assert (await site.moved(id))["lastAction"]["result"] == "error"
        assert "does not let the host in" in str((await site.events(id))[len(events) :])
        assert where(storage, volume) == ("in-use", ["h1"], 1)

    async def test_an_evacuation_reconnects_it(self, storage, site):
        volume = storage.add_volume("root", "iscsi", "web", CONTENT)
        id = (await site.launched(volumes=[volume]))["id"]
        await site.add_others()
        await site.kill("h1")
        (await site.evacuate(fenced=True)).raise_for_status()
        await site.work_until(id, lambda view: view["host"] == "h2" and "action" not in view)
        assert where(storage, volume) == ("in-use", ["h2"], 1)

    async def test_a_host_that_is_replaced_keeps_its_attachments(self, storage, site):
        volume = storage.add_volume("root", "iscsi", "web", CONTENT)
        id = (await site.launched(volumes=[volume]))["id"]
        before = [each["id"] for each in storage.attachments_of(volume)]
        await site.replace_host("h1")
        await site.work_until(id, lambda view: view["host"] == "h1")
        assert [each["id"] for each in storage.attachments_of(volume)] == before
        await site.deleted(id)
        assert_free(storage, volume)

    async def test_a_guest_that_virsh_moved_keeps_the_login_that_it_has(self, storage, site):
        volume = storage.add_volume("root", "iscsi", "web", CONTENT)
        id = (await site.launched(volumes=[volume]))["id"]
        (first,) = (each["id"] for each in storage.attachments_of(volume))
        await site.add_others()
        site.hosts["h2"].start(site.hosts["h1"].domains.pop(id))
        await site.heal()
        await site.work_until(id, lambda view: view["host"] == "h2")
        assert first in [each["id"] for each in storage.attachments_of(volume)]
        for host in ("h1", "h2"):
            assert (await site.moved(id))["host"] == host
            assert where(storage, volume) == ("in-use", [host], 1)

    async def test_heal_reports_the_attachments_that_a_restore_forgot(self, storage, site):
        own, *forgotten = (storage.add_volume("it", "nfs", "web", CONTENT) for _ in range(5))
        storage.reserve_volume(storage.add_volume("novas", "nfs", "web"), str(uuid4()))
        await site.launched(volumes=[own])
        backup = dict(site.store.records)
        id = (await site.launched(volumes=forgotten))["id"]
        await site.restart(backup)
        strays = [e for e in (await site.heal())["findings"] if e["kind"] == "stray_attachment"]
        assert [each["consumer"] for each in strays] == [id] * 4
        for volume in forgotten:
            (attachment,) = storage.attachments_of(volume)
            assert any(f"{attachment['id']} of volume {volume}" in e["reason"] for e in strays)
