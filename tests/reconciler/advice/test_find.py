"""Finding things by what people type and paste."""

import random

import pytest
from msgspec.structs import replace

from moorage_common.wire.addresses import GuestAddress, GuestAddresses
from moorage_common.wire.find import FindQuery
from moorage_common.wire.first_boot import FixedAddress
from moorage_reconciler.advice.find.best import Best
from moorage_reconciler.advice.find.search import find
from moorage_reconciler.advice.find.text import needles_of
from moorage_reconciler.model.token import Caller
from tests.support.agents import domain, gpu, nic
from tests.support.launching import TENANT, Site
from tests.support.ledgers import uuid_of
from tests.support.linked_site import LinkedSite
from tests.support.outside import Outside

pytestmark = pytest.mark.anyio

MAC, MDEV, LEGACY = "52:54:00:0a:bc:de", uuid_of("slice"), uuid_of("Legacy-DB")


@pytest.mark.parametrize(
    ("field", "typed", "meant"),
    [
        *(
            ("mac", typed, MAC)
            for typed in (
                " 52-54-00-0A-BC-DE\t",
                "5254.000a.bcde",
                "5254000ABCDE",
                "52:54:0:a:bc:de",
            )
        ),
        ("mac", "52.54.00.0a.bc.de", MAC),
        ("mac", "52 54 00 0a bc de", MAC),
        ("mac", "525400-0abcde", MAC),
        ("mac", "BC-DE", "bc:de"),
        ("mac", "5254.00", "52:54:00"),
        ("mac", "10.20.30", ""),
        ("mac", "db", ""),
        *(
            ("pci", typed, "0000:af:00.0")
            for typed in ("AF:00.0", "pci_0000_af_00_0", "00000000:AF:00.0", "pci@0000:af:00.0")
        ),
        ("pci", "pci_0000_af", "0000:af"),
        ("pci", "AF:00", "af:00"),
        ("pci", "web", ""),
        *(("ip", typed, "10.0.0.5") for typed in ("10.0.0.5/24", "010.000.0.05", "10.0.0.5:22")),
        ("ip", "::ffff:10.0.0.5", "10.0.0.5"),
        ("ip", "[2001:0DB8:0:0::5]:22", "2001:db8::5"),
        ("ip", "fe80::1%eth0", "fe80::1"),
        ("ip", "10.0.", "10.0."),
        ("uuid", "{" + MDEV.upper().replace("-", "") + "}", MDEV),
        ("uuid", f"mdev_{MDEV.replace('-', '_')}_0000_41_00_0", MDEV),
        ("uuid", "db", ""),
    ],
)
def test_a_text_is_read_as_tools_print_it(field, typed, meant):
    assert getattr(needles_of(typed), field) == meant


def test_the_best_few_are_those_that_a_full_sort_gives():
    rng = random.Random(1)
    for count in (1, 3, 20):
        few, everything = Best(count, lambda _: True), Best(10**6, lambda _: True)
        for _ in range(1000):
            id = str(rng.randrange(200))
            value = "".join(rng.choices("ab-", k=rng.randint(1, 6)))
            what = (rng.choice(["guest", "host"]), id, id)
            by = rng.choice(["name", "mac"])
            for each in (few, everything):
                each.offer(what, by, value, ("ab",))
        assert [e[:9] for e in few.in_order()] == [e[:9] for e in everything.in_order()[:count]]
        assert len(few.in_order()) == count


@pytest.fixture
async def site():
    async with Site() as site:
        cards = [gpu("0000:af:00.0"), gpu("0000:b0:00.0", vgpus=4, mdevs=[MDEV])]
        host = await site.host("db-host", devices=[*cards, nic("0000:41:00.0")])
        await site.http.post("/v1/projects/web/compute/placement-groups", json={"name": "dbs"})
        site.ids = {}
        for name in ("db", "db-2", "old db", "feedback"):
            site.ids[name] = (await site.create(name=name))["id"]
        theirs = {"name": "db-theirs", "flavor": "small"}
        await site.http.post("/v1/projects/other/compute/instances", json=theirs)
        await site.build()
        host.start(domain("Legacy-DB", pci_devices=("0000:af:00.0",), mdevs=(MDEV,)))
        await host.sync(site.http)
        book = {
            site.ids["db"]: nics(MAC, "10.0.0.5"),
            site.ids["db-2"]: nics("52:54:00:00:00:02", "10.0.0.50"),
            LEGACY: nics("52:54:00:00:00:03", "10.0.0.51"),
        }
        evidence = site.parts.evidence
        evidence[host.host_id] = replace(evidence[host.host_id], addresses=book)
        yield site


def nics(mac, ip):
    return GuestAddresses((mac,), (GuestAddress(ip, mac, "dhcp"),))


async def found(site, text, headers=None, **query):
    answer = await site.http.get("/v1/find", params={"text": text, **query}, headers=headers)
    return answer.raise_for_status().json()


async def names(site, text, headers=None, **query):
    return [each["name"] for each in (await found(site, text, headers, **query))["matches"]]


async def test_the_best_matches_come_first(site):
    by_start = ["db-host", "db-2", "db-theirs", "dbs"]
    assert await names(site, " DB ") == ["db", *by_start, "old db", "Legacy-DB", "feedback"]
    assert await names(site, "db", kind="group") == ["dbs"]
    assert await names(site, "db  OLD") == await names(site, "OL*db*") == ["old db"]
    assert await names(site, "10.0.*") == await names(site, "10.0.") != []
    assert await names(site, "10.0.0.5") == ["db", "db-2", "Legacy-DB"]
    assert [(await found(site, "db", limit=n))["more"] for n in (7, 8)] == [True, False]
    assert (await found(site, "5254.000A.BCDE"))["matches"] == [
        {"kind": "guest", "id": site.ids["db"], "name": "db", "by": "mac", "value": MAC}
        | {"exact": True, "project": "web", "host": "db-host"}
    ]


async def test_an_address_finds_the_card_and_who_has_it(site):
    assert await names(site, "pci_0000_af_00_0") == ["Legacy-DB", "db-host-gpu-0000:af:00.0"]
    assert await names(site, MDEV.upper()) == ["Legacy-DB", "db-host-gpu-0000:b0:00.0"]
    assert await names(site, "41:10.2") == ["db-host-pf-0000:41:00.0"]
    assert await names(site, "10DE") == await names(site, "db-host gpu") != []


async def test_a_part_of_any_uuid_finds_its_owner(site):
    host = (await site.http.get("/v1/hosts/db-host")).json()
    for uuid, name in [(host["id"], "db-host"), (host["root"], "db-host"), (LEGACY, "Legacy-DB")]:
        for typed in (uuid[:8].upper(), uuid[9:23], uuid.replace("-", "")[4:20]):
            assert await names(site, typed) == [name]
    orphan, rows = uuid_of("orphan"), {host["root"]: {"resources": {"DISK_GB": 1}}}
    claim = {"project_id": "p", "user_id": "u", "consumer_type": "A", "consumer_generation": None}
    await site.http.put(f"/allocations/{orphan}", json=claim | {"allocations": rows})
    [match] = (await found(site, orphan[:13]))["matches"]
    assert (match["id"], match["host"]) == (orphan, "db-host")


async def test_a_guest_is_found_by_its_mac_before_it_runs(site):
    await site.add("network", name="lan", kind="bridge", source="br0")
    view = await site.create(name="new", networks=["lan"])
    assert await names(site, view["macs"][0].replace(":", "-")) == ["new"]


async def test_a_guest_is_found_by_the_address_of_its_port():
    with (outside := Outside()).installed():
        outside.addresses = (FixedAddress("192.0.2.7/24"),)
        async with LinkedSite() as site:
            await site.launched(name="ported", networks=["outside-lan"])
            for headers in (None, TENANT):
                assert await names(site, "192.0.2.7", headers) == ["ported"]
            assert await names(site, "192.0.2.7", TENANT | {"X-Auth-Token": "dev:other"}) == []


async def test_a_rack_or_a_zone_is_found_once_and_only_by_an_administrator(site):
    for name, rack in (("a", "East-7"), ("b", "East-7"), ("c", "East-70")):
        await site.host(name)
        change = {"rack": rack, "zone": "east"}
        (await site.http.patch(f"/v1/hosts/{name}", json=change)).raise_for_status()
    assert [(e["kind"], e["name"]) for e in (await found(site, " EAST"))["matches"]] == [
        *(("zone", "east"), ("rack", "East-7"), ("rack", "East-70"))
    ]
    assert await names(site, "east", kind="rack") == ["East-7", "East-70"]
    assert await names(site, "east", kind="host") == await names(site, "east", TENANT) == []


async def test_a_member_finds_only_their_own_and_learns_no_host(site):
    own = await found(site, "db", TENANT)
    assert [each["name"] for each in own["matches"]] == ["db", "db-2", "dbs", "old db", "feedback"]
    assert "host" not in str(own)
    assert await names(site, "10.0.0.5", TENANT) == ["db", "db-2"]
    assert (
        await names(site, MAC, TENANT) == await names(site, site.ids["db"][:13], TENANT) == ["db"]
    )
    assert not (await found(site, "db", TENANT, limit=5))["more"]
    for text in ("db-host", "af:00.0", "10.0.0.51", LEGACY, MDEV, "theirs"):
        assert await names(site, text)
        assert await found(site, text, TENANT) == {"matches": [], "more": False}


async def test_a_policy_narrows_what_is_found(site):
    allowed = {"effect": "allow", "actions": ["compute:List*"], "resources": ["instance/db-*"]}
    wanted = {"principal": "p", "project": "web", "policy": {"statements": [allowed]}}
    token = (await site.http.post("/v1/tokens", json=wanted)).json()["token"]
    assert await names(site, "db", {"X-Auth-Token": token}) == ["db-2"]


async def test_what_cannot_be_looked_for_is_refused(site):
    for text, cause in [("  ", "more than spaces"), ("x" * 256, "255")]:
        answer = await site.http.get("/v1/find", params={"text": text})
        assert answer.is_client_error and cause in answer.text
    for text in ("*", "(", "\\", "%", ":", ".", "-", "::", "[", "999.1.1.1", "ß", "\u0661.1.1.1"):
        await found(site, text)


async def test_the_fleet_may_change_between_steps(site):
    admin, ledger = Caller("a", None, frozenset(["admin"])), site.parts.ledger
    steps = find(ledger.fleet, site.parts.evidence, admin, FindQuery("db"))
    next(steps)
    await site.http.post("/v1/hosts/db-host/retire", json={"apply": True})
    assert "db-host" not in [each.name for each in (await ledger.run(steps)).matches]
