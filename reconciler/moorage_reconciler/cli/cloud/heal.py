"""`heal`, `undo`, `history` and `holds` with `--os-cloud`. They need no reconciler."""

import asyncio
import contextlib
import getpass
import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

from moorage_common.client import Client
from moorage_common.errors import ConfigError, Unreachable
from moorage_common.local import default_state_dir, find_endpoint
from moorage_common.wire.cloud import Witness, Witnesses
from moorage_common.wire.heal import HealReport, HealRequest, HoldList, LiftHolds, UndoRequest
from moorage_common.wire.journal import History, HistoryQuery
from moorage_reconciler.cli.output.findings import progress_bar
from moorage_reconciler.cli.output.text import warn
from moorage_reconciler.heal.config import HealConfig
from moorage_reconciler.heal.journal import Journal
from moorage_reconciler.openstack.clients.placement import Placement
from moorage_reconciler.openstack.clients.session import CloudError
from moorage_reconciler.openstack.heal.context import CloudContext, open_cloud
from moorage_reconciler.openstack.heal.heal import heal_cloud
from moorage_reconciler.openstack.heal.journal import CloudWriter
from moorage_reconciler.openstack.heal.periodic import write_metrics
from moorage_reconciler.openstack.heal.undo import undo_in_cloud
from moorage_reconciler.openstack.records import INTENTS

T = TypeVar("T")


class CloudHealCommands:
    def __init__(self, name: str, state_dir: Path | None) -> None:
        self._name = name
        self._state_dir = state_dir or default_state_dir()

    def heal(self, request: HealRequest, url: str | None, metrics_file: Path | None) -> HealReport:
        async def witnesses() -> Sequence[Witness]:
            return await asyncio.to_thread(_witnesses, url)

        if metrics_file and not os.access(metrics_file.parent, os.W_OK):
            raise ConfigError(f"--metrics-file: cannot write in {metrics_file.parent}")
        report = None
        try:
            report = self._run(lambda cloud: heal_cloud(cloud, request, HealConfig(), witnesses))
        finally:
            if metrics_file:
                write_metrics(metrics_file, report)
        return report

    def undo(self, run: str, request: UndoRequest) -> HealReport:
        return self._run(lambda cloud: undo_in_cloud(cloud, run, request))

    def history(self, query: HistoryQuery) -> History:
        async def read(cloud: CloudContext) -> History:
            await _settle(cloud)
            return await Journal(cloud.state).history(query)

        return self._run(read)

    def holds(self) -> HoldList:
        async def read(cloud: CloudContext) -> HoldList:
            return Journal(cloud.state).holds()

        return self._run(read)

    def lift(self, request: LiftHolds) -> HoldList:
        return self._run(lambda cloud: Journal(cloud.state).lift_holds(request))

    def _run(self, work: Callable[[CloudContext], Awaitable[T]]) -> T:
        async def run() -> T:
            with progress_bar() as progress:
                async with open_cloud(self._name, self._state_dir, _user(), progress) as cloud:
                    return await work(cloud)

        return asyncio.run(run())


def _user() -> str:
    with contextlib.suppress(KeyError, OSError):
        return getpass.getuser()
    return f"user {os.getuid()}"


def _witnesses(url: str | None) -> Sequence[Witness]:
    """Those of a reconciler that was named, or that runs on this machine."""
    named = url or os.environ.get("MOORAGE_URL")
    if not (named or (endpoint := find_endpoint(None, None)).is_local or endpoint.token):
        return ()
    try:
        with Client(url) as client:
            return client.call("GET", "/v1/witnesses", Witnesses).witnesses
    except Unreachable:
        if named:
            raise
        return ()


async def _settle(cloud: CloudContext) -> None:
    """The history needs the cloud only to learn what became of an interrupted write."""
    if runs := {intent.entries[0].run for intent in cloud.state.fleet.all(INTENTS)}:
        try:
            await CloudWriter(cloud.state, await Placement.connect(cloud.session)).settle()
        except CloudError as error:
            doubt = f"A write of run {', '.join(sorted(runs))} was interrupted, and is not shown"
            warn(f"{doubt}: {error}")
