"""Writing the image that `image.py` reads, in the background, whenever it has grown stale."""

import asyncio
import contextlib
import os
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import structlog
from msgspec.structs import replace

from moorage_reconciler.ledger.follower import Follower
from moorage_reconciler.ledger.image_file import (
    END,
    Part,
    UnusableImage,
    framed,
    heading,
    read_token,
)
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.consumer import CONSUMERS, CONSUMERS_BY_PROVIDER
from moorage_reconciler.model.errors import Unavailable
from moorage_reconciler.model.fleet import Fleet, Steps
from moorage_reconciler.model.healing import LAST_LISTS
from moorage_reconciler.model.host import HOSTS, HOSTS_BY_ROOT
from moorage_reconciler.model.instance import INSTANCES
from moorage_reconciler.model.provider import NOTHING, PROVIDERS
from moorage_reconciler.model.table import Table
from moorage_reconciler.store import logged
from moorage_reconciler.store.base import SharedStore, StoreError
from moorage_reconciler.store.sqlite import SqliteStore
from moorage_reconciler.store.touched import TouchedRecords

LEAST_RECORDS = 100_000
"""A smaller fleet loads within a second anyway."""
_MOST_CHANGED = 0.05
_RECORDS_IN_A_PART = 2000
_FIRST_LOOK_SECONDS, _LOOK_SECONDS = 5.0, 30.0
_SHARE_OF_THE_TIME = 0.1
_REST_SECONDS = 0.02

log = structlog.get_logger()


class ImageWriter(ABC):
    def __init__(self, ledger: Ledger, path: Path) -> None:
        self._ledger, self._path = ledger, path

    @abstractmethod
    def is_due(self, records: int) -> bool:
        """For a fleet of this size. It blocks."""

    @abstractmethod
    def _vouching(self) -> contextlib.AbstractAsyncContextManager[str]:
        """A token for the fleet as it is on entering. The image is in place on leaving."""

    async def work(self) -> None:
        await asyncio.sleep(_FIRST_LOOK_SECONDS)
        while True:
            began, fleet = time.monotonic(), self._ledger.fleet
            try:
                if await asyncio.to_thread(self.is_due, sum(map(fleet.count, fleet.tables))):
                    await self.write()
            except (OSError, StoreError) as error:
                log.warning("cannot write the image, so a restart will be slow", cause=str(error))
            await asyncio.sleep(max(_LOOK_SECONDS, (time.monotonic() - began) / _SHARE_OF_THE_TIME))

    async def write(self) -> None:
        ledger, unfinished = self._ledger, Path(f"{self._path}.new")
        await ledger.run(ledger.fleet.build_index(CONSUMERS_BY_PROVIDER), rest=_REST_SECONDS)
        async with self._vouching() as token:
            fleet = ledger.fleet.snapshot()
            try:
                # Never into a file that is there: another reconciler may be writing it.
                unfinished.unlink(missing_ok=True)
                with open(unfinished, "xb", opener=_private) as file:
                    file.write(heading(token, fleet.tables))
                    await ledger.run(_write_parts(fleet, file), rest=_REST_SECONDS)
                await asyncio.to_thread(unfinished.replace, self._path)
            finally:
                unfinished.unlink(missing_ok=True)
        log.info("wrote the image", path=str(self._path))

    def _token(self) -> str:
        with contextlib.suppress(OSError, UnusableImage), self._path.open("rb") as file:
            return read_token(file, self._ledger.fleet.tables)
        return ""


class SqliteImageWriter(ImageWriter):
    def __init__(self, ledger: Ledger, store: SqliteStore, committer: Executor) -> None:
        super().__init__(ledger, store.image_path)
        self._touched, self._committer = TouchedRecords(store), committer

    def is_due(self, records: int) -> bool:
        if (changes := self._touched.count_since(self._token())) is None:
            # Only a new image lets the database forget the changes that it has noted.
            return records >= LEAST_RECORDS or self._touched.are_watched()
        return changes > _MOST_CHANGED * max(records, LEAST_RECORDS)

    @contextlib.asynccontextmanager
    async def _vouching(self) -> AsyncIterator[str]:
        loop, token = asyncio.get_running_loop(), secrets.token_hex(16)
        since = await loop.run_in_executor(self._committer, self._touched.watch)
        await self._ledger.write(lambda _: None)  # Memory now has all that is noted up to there.
        yield token
        await loop.run_in_executor(self._committer, self._touched.vouch_for, token, since)


class SharedImageWriter(ImageWriter):
    """Each reconciler on a server keeps its own, whether it is active or not."""

    _ledger: Follower

    def __init__(self, follower: Follower, store: SharedStore, path: Path) -> None:
        super().__init__(follower, path)
        self._store = store

    def is_due(self, records: int) -> bool:
        """It also has the log keep twice the changes that an image is renewed after."""
        most = _MOST_CHANGED * records if records >= LEAST_RECORDS else 0
        self._store.least_logged = int(2 * most * logged.CHARACTERS_FOR_A_CHANGE)
        if not most or (position := self._ledger.position) is None:
            return False
        changes = logged.count_between(self._store, self._token(), position)
        return changes is None or changes > most

    @contextlib.asynccontextmanager
    async def _vouching(self) -> AsyncIterator[str]:
        if (position := self._ledger.position) is None:
            raise Unavailable("this reconciler is loading the ledger", retry_after=1)
        yield logged.token_of(position)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _write_parts(fleet: Fleet, file: BinaryIO) -> Steps[None]:
    """It is not synced: the checksums tell if a crash has cut it short."""
    found, counts = _records(fleet), Counter[str]()
    while some := list(islice(found, _RECORDS_IN_A_PART)):
        part: Part = {}
        for table, record in filter(None, some):
            part.setdefault(table.name, []).append(record)
        counts.update({name: len(records) for name, records in part.items()})
        yield
        file.write(framed(part))
        yield
    for table in fleet.tables:
        if counts[table.name] != fleet.count(table):
            raise AssertionError(f"the image does not have each {table.name} once")
    file.write(END)


def _records(fleet: Fleet) -> Iterator[tuple[Table[Any], Any] | None]:
    """Records share values only within a part, so those of one host go together.

    None stands for one that is passed over, so that the caller can pause.
    """
    trees = fleet.trees
    for root, tree in trees.items():
        yield from ((HOSTS, host) for host in fleet.find(HOSTS_BY_ROOT, root))
        yield (LAST_LISTS, last) if (last := fleet.get(LAST_LISTS, root)) else None
        for uuid, provider in tree.providers.items():
            yield PROVIDERS, replace(provider, used={}, unbooked=NOTHING)
            for key in fleet.keys_with(CONSUMERS_BY_PROVIDER, uuid):
                if (claim := fleet.get(CONSUMERS, key)) and claim.allocations[0].provider == uuid:
                    yield CONSUMERS, claim
                    yield (INSTANCES, its) if (its := fleet.get(INSTANCES, key)) else None
                else:
                    yield None
    is_done: dict[Table[Any], Callable[[Any], object]] = {
        HOSTS: lambda host: host.root in trees,
        LAST_LISTS: lambda last: last.root in trees,
        INSTANCES: lambda instance: fleet.get(CONSUMERS, instance.id),
    }
    for table in fleet.tables:
        for record in () if table in (PROVIDERS, CONSUMERS) else fleet.all(table):
            yield None if table in is_done and is_done[table](record) else (table, record)
