"""Record what this release stores: `python -m tests.formats.record`.

Run it once for each new schema revision, and never change a directory that has been released.
"""

import asyncio
import contextlib
import json
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from moorage_agent.identity import hold_host_id
from moorage_agent.launch import records
from moorage_agent.launch.files import FileId
from moorage_agent.launch.power import POWER_FILE, StoppedGuests
from moorage_common.errors import ApiError
from moorage_common.wire.builds import Failure
from moorage_common.wire.enrolment import hash_secret
from moorage_reconciler.ledger import codec
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.import_part import (
    ACCEPTED_IMPORTS,
    IMPORT_PARTS,
    ONLY_IMPORT,
    AcceptedImport,
    ImportPart,
)
from moorage_reconciler.store.base import Batch, LogRow
from moorage_reconciler.store.records import fold
from moorage_reconciler.store.revisions import HEAD
from moorage_reconciler.store.sqlite import SqliteStore
from tests.support.agents import SimAgent, domain, gpu, host_tree, nic
from tests.support.launching import Site
from tests.support.ledgers import reconciler, uuid_of
from tests.support.outside import Outside
from tests.support.ssh import key_pair
from tests.support.waiting import free_port

CREDENTIAL = "mrg_only-for-the-format-fixture"
LISTS = [
    *("/resource_providers", "/traits?name=startswith:CUSTOM_", "/usages?project_id=web"),
    *(f"/v1/{each}" for each in ("tokens", "instances", "holds", "journal", "hosts")),
    *(f"/v1/{each}" for each in ("flavors", "images", "networks", "volumes")),
    *(f"/v1/projects/web/compute/{each}" for each in ("quota", "placement-groups")),
]
GUESTS = frozenset([uuid_of("orphan")])
DRIVE = "0000:09:00.0"
DEVICES = [nic("0000:41:00.0"), gpu("0000:08:00.0", node=1)]


async def post(site, path, headers=None, **body):
    answer = (await site.http.post(path, json=body, headers=headers)).raise_for_status()
    return answer.json() if answer.content else None


async def add_hosts(site, host_id):
    join = await post(site, "/v1/join-tokens", uses=2)
    enrolment = {"hostId": host_id, "name": "enrolled", "secretHash": hash_secret(CREDENTIAL)}
    await post(site, "/v1/enrol", {"X-Auth-Token": join["token"]}, **enrolment)
    for name in ("h1", "h2"):
        await site.host(name, rack=f"rack-{name}", devices=DEVICES, hugepages=64, pool="ceph")
    await site.http.put("/traits/CUSTOM_GOLD")
    with contextlib.suppress(ApiError):  # Refused, which records a clash.
        await SimAgent("h1", host_id=uuid_of("reinstalled")).sync(site.http)


async def add_guests(site):
    statement = {"effect": "allow", "actions": ["compute:Get*"], "resources": ["instance/*"]}
    await post(
        site, "/v1/tokens", principal="ci", project="web", policy={"statements": [statement]}
    )
    await site.add(
        "image", name="os", url="https://images.example/os", format="raw", sha256="0" * 64
    )
    await site.add("network", name="lan", kind="bridge", source="br0")
    await site.add("volume", name="data", project="web", pool="default", volume="data.img")
    await site.http.put("/v1/projects/web/compute/quota", json={"instances": 20})
    await post(site, "/v1/projects/web/compute/placement-groups", name="db", tags={"team": "é"})
    await site.flavor("huge", vcpus=999)
    await site.create(
        name="db", image="os", networks=["lan"], volumes=["data"], placementGroup="db"
    )
    await site.create(name="linked", networks=["outside"], volumes=["outside"])
    await site.build()
    await post(site, "/v1/plans/exclusions", guest="db", reason="its licence")
    await post(site, "/v1/projects/web/compute/ssh-keys", name="team", publicKeys=[key_pair()[1]])
    await site.create(name="unplaceable", flavor="huge", sshKeyNames=["team"], userData="#!/bin/sh")
    await site.create(name="reserved", launcher="external")
    keyed = await site.ask({"Idempotency-Key": "once"}, name="building")
    await site.until(keyed.json()["id"], lambda view: "host" in view)


async def add_history(site):
    host = site.hosts["h1"]
    host.start(domain("gpu", pci_devices=("0000:08:00.0",), project="web"), domain("orphan"))
    await site.heal()
    del host.domains[uuid_of("orphan")]
    host.tree = replace(host_tree("flat", devices=DEVICES[:1], pool="ceph"), launches=True)
    await host.sync(site.http)
    await post(site, f"/v1/heal/runs/{(await site.heal())['run']}/undo", apply=True)
    await site.http.patch("/v1/hosts/h2", json={"disabled": True})
    dark = replace(site.parts.ledger.fleet.get(HOSTS, site.hosts["h2"].host_id), may_hold=GUESTS)
    await site.parts.ledger.write(lambda draft: draft.put(HOSTS, dark))


async def add_what_is_in_use(site):
    """A withheld VF, a drive to wipe, a former owner, guests that vanished, and a stray."""
    drive = replace(gpu(DRIVE), traits={"HW_PCI_ONE_TIME_USE": "pci"})
    host = await site.host("h3", launches=False, devices=[DEVICES[0], drive])
    await post(site, "/v1/hosts/h3/withhold", device="0000:41:10.0", reason="no link")
    host.start(domain("a"), domain("b"), domain("left", pci_devices=(DRIVE,), project="web"))
    scope = {"apply": True, "graceSeconds": 0, "host": "h3"}
    for _ in range(2):
        await host.sync(site.http)
        await host.sync(site.http)
        await post(site, "/v1/heal", **scope)
        host.domains.pop(uuid_of("left"), None)
    host.domains.clear()
    await host.start(domain("stray", pci_devices=("0000:41:10.1",))).sync(site.http)


async def add_decisions(site):
    """An adoption rule, and an accepted finding."""
    await post(site, "/v1/adoption/rules", name="old-*", project="web", apply=True)
    finding = next(each["id"] for each in (await post(site, "/v1/heal"))["findings"] if each["id"])
    until = datetime.fromtimestamp(site.clock.now + 86400, UTC).isoformat()
    await post(site, "/v1/heal/accepted", findings=[finding], reason="known", until=until)


async def add_held_room(site):
    """A plan that stops at its only move, and another that holds room."""
    guest = (await site.http.get("/v1/instances", params={"name": "gpu"})).json()["instances"][0]
    move = {"guest": guest["id"], "name": "gpu", "from": guest["host"], "to": "h3"}
    move |= {"reason": "r", "way": "live", "memoryMb": 1, "diskGb": 0, "allocations": {}}
    plan = {"kind": "repair", "summary": "s", "complete": True, "moves": [move]}
    await post(site, "/v1/applied-plans", plan=plan)
    room = await site.http.get("/v1/plans/room", params={"query": "resources=VCPU:1"})
    await post(site, "/v1/applied-plans", plan=room.json())


async def add_presumed_use(site):
    """A claim that is released before its host has listed its domains."""
    await site.restart()
    (await site.http.delete(f"/allocations/{uuid_of('b')}")).raise_for_status()


def interrupt_an_import(store):
    """As a crash leaves it: accepted, with a part still to apply."""
    part = LogRow(IMPORT_PARTS.name, (), codec.encode(ImportPart(traits=("CUSTOM_IMPORTED",))))
    accepted = {(ACCEPTED_IMPORTS.name, ONLY_IMPORT): codec.encode(AcceptedImport(1))}
    store.commit(Batch(accepted, [part]))


def record_agent(directory):
    with hold_host_id(directory) as host_id:
        (directory / "credential").write_text(f"{CREDENTIAL}\n")
        attempt, cell = uuid_of("attempt"), records.NumaCell(0, 2 << 20, 2048, (0, 1))
        claim = records.Claim(
            ((0,), (1,)),
            (cell,),
            (records.Hostdev("0000:41:10.0", network=0),),
            (records.Vgpu("0000:08:00.0", "nvidia-1", uuid_of("mdev"), ours=True),),
        )
        failure = Failure("spawning", "it did not start", "no memory", elsewhere=True)
        where = f"/var/lib/libvirt/images/moorage/{attempt}"
        build = records.AttemptRecord(
            1, uuid_of("vm"), attempt, where, "cleaning", "spawning", claim, True, failure
        )
        build = replace(build, disk=FileId(12, 1 << 60), kept={"disk.qcow2": "a clone uses it"})
        records.AttemptRecords(records.make_directory(directory, "builds"), lambda: None).put(build)
        power = StoppedGuests("boot", frozenset([uuid_of("off")]), frozenset([attempt]))
        (directory / "builds" / POWER_FILE).write_bytes(msgspec.json.encode(power) + b"\n")
    (directory / "agent.lock").unlink()
    return host_id


def leave_recent_changes(store, stored):
    """Some records only in place, and the consumers behind a stale row or a deleted one."""
    consumers = {key: body for key, body in stored.items() if key[0] == "consumer" and body}
    store.commit(Batch(dict.fromkeys([*consumers, ("consumer", "deleted")], '"stale"')))
    with store.transaction() as connection:
        fold(connection)
    store.commit(Batch(consumers | {("consumer", "deleted"): None}))


async def answers_of(database):
    with contextlib.closing(SqliteStore(database)) as store:
        async with reconciler(store=store) as (_, http):
            paths = list(LISTS)
            for each in (await http.get("/resource_providers")).json()["resource_providers"]:
                parts = ("inventories", "traits", "aggregates", "allocations")
                paths += [f"/resource_providers/{each['uuid']}/{part}" for part in parts]
            for each in (await http.get("/v1/instances")).json()["instances"]:
                paths.append(
                    f"/v1/projects/{each['project']}/compute/instances/{each['id']}/events"
                )
            return {path: (await http.get(path)).raise_for_status().json() for path in paths}


async def main(directory):
    directory.mkdir()
    # Nothing listens for the webhook, so its notices stay in the database.
    async with Site(webhook=f"http://127.0.0.1:{free_port()}/") as site:
        await add_hosts(site, record_agent(directory / "agent"))
        await add_guests(site)
        await add_history(site)
        await add_what_is_in_use(site)
        await add_held_room(site)
        await add_decisions(site)
        await add_presumed_use(site)
    database = directory / "moorage.db"
    with contextlib.closing(SqliteStore(database)) as store:
        logged = [row for entries in site.store.logs.values() for _, row in entries]
        store.commit(Batch(site.store.records, logged))
        leave_recent_changes(store, site.store.records)
        interrupt_an_import(store)
    answers = await answers_of(database)
    lines = (f"{json.dumps(path)}: {json.dumps(answer)}" for path, answer in answers.items())
    (directory / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    database.with_name("moorage.db.lock").unlink()


if __name__ == "__main__":
    with Outside().installed():
        asyncio.run(main(Path(__file__).with_name(HEAD)))
