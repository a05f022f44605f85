"""`explain` and `capacity` with `--os-cloud`: read the cloud's Placement, and answer here."""

import asyncio
import time

from moorage_common.wire.capacity import Capacity, CapacityQuestion
from moorage_common.wire.explain import ExplainQuestion, Explanation
from moorage_reconciler.api.v1.explain import query_from
from moorage_reconciler.cli.findings import progress_bar
from moorage_reconciler.model.fleet import Fleet, finish
from moorage_reconciler.openstack.clouds import find_cloud
from moorage_reconciler.openstack.keystone import open_session
from moorage_reconciler.openstack.placement import Placement
from moorage_reconciler.openstack.snapshot import read_books
from moorage_reconciler.services.explain import Explainer

_EXPLAINER = Explainer(query_from, {}, time.time)


def explain_in(cloud: str, question: ExplainQuestion) -> Explanation:
    return finish(_EXPLAINER.explain(asyncio.run(_read(cloud)), question))


def capacity_in(cloud: str, question: CapacityQuestion) -> Capacity:
    return finish(_EXPLAINER.capacity(asyncio.run(_read(cloud)), question))


async def _read(cloud: str) -> Fleet:
    with progress_bar() as progress:
        async with open_session(find_cloud(cloud)) as session:
            return (await read_books(await Placement.connect(session), progress)).as_fleet()
