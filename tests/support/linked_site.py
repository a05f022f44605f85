"""A site whose instances have ports or volumes in another service, and that can be killed."""

import asyncio
import time

import pytest

from moorage_common.errors import ApiError
from moorage_reconciler.model.link import LINKS
from tests.support.evacuating import EvacuatingSite
from tests.support.ledgers import uuid_of

SMALLER = {"cpus": 4}
"""For other hosts, so that h1 is tried first."""

_PATIENCE = 180


class LinkedSite(EvacuatingSite):
    kills = 0
    _dying = False

    @property
    def links(self):
        return list(self.parts.ledger.fleet.all(LINKS))

    def steps_stored(self):
        return [each.step for each in self.links]

    async def die(self):
        """For a step that is never to return. `work_until` starts the reconciler again."""
        self._dying = True
        await asyncio.Event().wait()

    async def work_until(self, id, condition):
        """And until no step is left."""
        deadline = time.monotonic() + _PATIENCE
        while not condition(view := await self.show(id)) or any(self.steps_stored()):
            assert time.monotonic() < deadline, f"{view} {self.links}"
            await asyncio.sleep(0.01)
            if self._dying:
                self._dying, self.kills = False, self.kills + 1
                await self.restart()
            await self.worker("restart_due").restart_due()
            for name in sorted(self.hosts.keys() - self.dead):
                self.clock.now += 0.01
                await self.hosts[name].work(self.http)
        return view

    async def first_order(self, name):
        async with asyncio.timeout(_PATIENCE):
            while not (orders := await self.hosts[name].orders(self.http)):
                await asyncio.sleep(0.01)
        return orders[0]

    async def launched(self, **fields):
        answer = await self.ask(**fields)
        assert answer.status_code == 202, answer.text
        return await self.work_until(answer.json()["id"], lambda view: view["status"] != "BUILD")

    async def moved(self, id, **how):
        (await self.migrate(id, **how)).raise_for_status()
        return await self.work_until(id, lambda view: "action" not in view)

    async def replace_host(self, name):
        """Its agent has lost its state, and comes back with another ID. Its guests run on."""
        host = self.hosts[name]
        host.host_id = uuid_of(f"the next {name}")
        with pytest.raises(ApiError):
            await host.sync(self.http)
        (await self.http.post(f"/v1/hosts/{name}/replace", json={})).raise_for_status()
        await self.tracker.caught_up()

    async def deleted(self, id):
        await self.delete(id)
        await self.work_until(id, lambda view: view is None)
        assert (self.links, self.claims) == ([], {})
