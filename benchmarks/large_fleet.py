"""The database of the fleet in `benchmarks.agents`, written directly.

One host is enrolled on a real reconciler, and its guests are claimed there. What that stored is
then repeated for every host, with that host's names and UUIDs.
"""

import asyncio
import contextlib
import hashlib
import itertools
import json
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import select

from benchmarks.agents import GUESTS, SIZES, Agents, SimHost
from moorage_common.wire.enrolment import hash_secret
from moorage_reconciler.model.host import aggregate_uuid
from moorage_reconciler.store import migrations, records
from moorage_reconciler.store.location import DATABASE_FILE, Location
from moorage_reconciler.store.schema import tables_of
from tests.support.server import Server
from tests.support.waiting import until

CACHE = Path.home() / ".cache" / "moorage-bench"
_HOSTS_IN_A_BATCH = 5000


class LargeServer(Server):
    """With tokens, and with time to load."""

    start_seconds = 900

    def __init__(self, directory: Path, *arguments: object) -> None:
        super().__init__(directory, *arguments, auth="token")

    def cpu_seconds(self) -> float:
        """Of all its threads, to the nanosecond."""
        return time.clock_gettime((~self.process.pid << 3) | 2)  # As clock_getcpuclockid(3) does.

    def wait_for_image(self) -> None:
        until(lambda: "wrote the image" in self.log.read_text(), "the image", self.start_seconds, 1)

    def peak_rss_mb(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024 / 1e6


def seed(location: Location, hosts: int) -> None:
    """Into an empty database. A reconciler that starts on it makes its own admin token."""
    template = _template()
    with contextlib.closing(location.open()) as database:
        until(database.try_to_lead, "the database's lease")
        with database.transaction(long=True) as connection:
            if isinstance(location.where, Path):  # Each page is then written once.
                connection.exec_driver_sql("PRAGMA cache_size = -3000000")
            for start in range(0, hosts, _HOSTS_IN_A_BATCH):
                numbers = range(start, min(start + _HOSTS_IN_A_BATCH, hosts))
                rows = sorted(itertools.chain.from_iterable(_rows(template, n) for n in numbers))
                records.write_in_place(connection, {(kind, key): body for kind, key, body in rows})


def copy_seeded(state_dir: Path, hosts: int) -> None:
    """As a reconciler's SQLite file. It is seeded once for each size and schema, and kept."""
    schema = map(Path.read_text, sorted(Path(migrations.__file__).parent.rglob("*.py")))
    version = hashlib.sha256(repr([*schema, SIZES, _words(SimHost(0))]).encode()).hexdigest()[:8]
    kept = CACHE / f"fleet-{hosts}-{version}.db"
    if not kept.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            seed(Location(Path(scratch, DATABASE_FILE)), hosts)
            Path(scratch, DATABASE_FILE).rename(kept)
    state_dir.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(kept, state_dir / DATABASE_FILE)


def _words(host: SimHost) -> list[str]:
    """All that tells this host's records from another's."""
    credential = hash_secret(host.secret)
    rack = host.rack, aggregate_uuid("rack", host.rack)
    providers = (host.provider(each.key) for each in host.tree.providers)
    own = host.id, host.name, host.boot_id, host.tree_digest, credential
    return [credential[-12:], *own, *rack, *host.guests(), *providers]


def _rows(template: str, number: int) -> Iterator[list[str]]:
    return (row.split("\t") for row in template.format(*_words(SimHost(number))).split("\n"))


def _template() -> str:
    host = SimHost(0)
    with tempfile.TemporaryDirectory() as scratch:
        with Server(scratch, auth="token") as server:
            asyncio.run(_enrol_one(server))
            server.http.post("/allocations", json=host.claims()).raise_for_status()
            adopted = f'moorage_instances{{status="ACTIVE"}} {GUESTS}.0'
            until(lambda: adopted in server.http.get("/metrics").text, "the guests' instances")
        with (
            contextlib.closing(Location.parse(None, server.state_dir).open()) as database,
            database.transaction() as connection,
        ):
            records.fold(connection)
            table = tables_of(connection).records.c
            found = connection.execute(select(table.kind, table.key, table.body))
            stored = {(kind, key): body for kind, key, body in found}
    words = _words(host)
    # The reconciler chose the credential's ID and the providers' UUIDs.
    words[0] = json.loads(stored["token", hash_secret(host.secret)])["id"]
    uuids = json.loads(stored["host", host.id])["providers"]
    words[-len(uuids) :] = [uuids[each.key] for each in host.tree.providers]
    rows = ("\t".join((*key, body)) for key, body in stored.items())
    word = re.compile("|".join(map(re.escape, words)))
    text = "\n".join(filter(word.search, rows)).replace("{", "{{").replace("}", "}}")
    return word.sub(lambda found: f"{{{words.index(found[0])}}}", text)


async def _enrol_one(server: Server) -> None:
    agents = Agents(1, server.url)
    await agents.all[0].enrol(server.http.post("/v1/join-tokens", json={}).json()["token"])
    await agents.all[0].report()
    agents.close()
