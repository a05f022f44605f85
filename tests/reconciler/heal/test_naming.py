"""Previews and the journal name guests, and keep their UUIDs."""

import msgspec
import pytest

from moorage_common.wire.heal import HealReport
from moorage_common.wire.hosts import HostView, ReshapePreview
from moorage_common.wire.journal import History
from moorage_reconciler.cli.commands import history, hosts
from moorage_reconciler.cli.output.findings import show_report
from moorage_reconciler.cli.output.plans import plan_lines
from moorage_reconciler.cli.output.trees import troubles
from tests.support.agents import domain, gpu, host_tree, nic, vf_address
from tests.support.launching import Site
from tests.support.ledgers import uuid_of

pytestmark = pytest.mark.anyio

WEB, CARD, PF = uuid_of("web-1"), "0000:1a:00.0", "0000:41:00.0"
CARDS = [gpu(CARD), gpu("0000:1b:00.0"), gpu("0000:1c:00.0", vgpus=4), nic(PF, bandwidth=10)]


async def test_each_preview_names_the_guest(capsys):
    async with Site() as site:

        async def ask(path, kind=dict, **body):
            answer = await site.http.request("POST" if body else "GET", path, json=body or None)
            return msgspec.json.decode(answer.raise_for_status().content, type=kind)

        host = await site.host("h1", devices=CARDS)
        host.start(domain("web-1", pci_devices=(CARD, vf_address(PF, 0))))
        show_report(msgspec.convert(await site.heal(apply=False), HealReport))
        assert f"{WEB}  web-1" in capsys.readouterr().out
        shown = hosts._row(await ask("/v1/hosts/h1", HostView))
        assert shown[6:9] == ["1/2, 0/4 vGPUs", "1/4", "yes"]
        run = (await site.heal())["run"]

        await ask("/v1/hosts/h1/withhold", device=CARD, reason="ECC")
        assert f"held by {WEB} (web-1)" in next(troubles(await ask("/v1/hosts/h1", HostView)))
        flat = msgspec.to_builtins(host_tree("flat", devices=CARDS))
        reshape = await ask("/v1/hosts/h1/reshape-preview", ReshapePreview, tree=flat)
        assert f"~ consumer {WEB} (web-1)" in plan_lines(reshape.plan)
        [retired] = (await ask("/v1/hosts/h1/retire", apply=False))["plan"]["consumers"]
        assert (retired["uuid"], retired["name"]) == (WEB, "web-1")
        [undone] = (await ask(f"/v1/heal/runs/{run}/undo", apply=True))["findings"]
        assert (undone["guest"], undone["outcome"]) == ("web-1", "done")
        assert [each["name"] for each in (await ask("/v1/holds"))["holds"]] == ["web-1"]

        await ask("/v1/hosts/h1/retire", apply=True)
        [entry] = (await ask(f"/v1/journal?run={run}", History)).entries
        assert history._row(entry)[5:7] == [WEB, "web-1"]


async def test_a_hold_keeps_the_name_of_a_guest_that_is_gone():
    async with Site() as site:
        host = await site.host("h1")
        host.start(domain("web-1"))
        await site.heal()
        await site.tracker.caught_up()
        del host.domains[WEB]
        run = (await site.heal())["run"]
        await site.http.post(f"/v1/heal/runs/{run}/undo", json={"apply": True})
        lifted = await site.http.post("/v1/holds/lift", json={"consumers": ["WEB-1"]})
        assert [(e["consumer"], e["name"]) for e in lifted.json()["holds"]] == [(WEB, "web-1")]
