"""The real ledger in this process, on a store in memory and a clock that the test moves."""

import contextlib
import uuid
from concurrent.futures import Executor, Future

import httpx
from msgspec.structs import replace

from moorage_reconciler.access.auth import NoAuth, TokenAuth
from moorage_reconciler.app.build import build
from moorage_reconciler.app.config import ServerConfig
from moorage_reconciler.app.parts import Parts
from moorage_reconciler.ledger.claims import write_claims
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.consumer import CONSUMERS, Consumer, rows_of
from moorage_reconciler.model.provider import PROVIDERS, Inventory, Provider
from moorage_reconciler.store.base import StoreError


class ManualClock:
    """Moves when told, and by a microsecond at each reading so that no two moments are equal."""

    def __init__(self, now=1_800_000_000.0):
        self.now = now

    def __call__(self):
        self.now += 1e-6
        return self.now

    def advance(self, seconds):
        self.now += seconds


class MemoryStore:
    """Set `fail` to "before" or "after" to fail the next commit on that side of taking hold."""

    largest_record = 1 << 30

    def __init__(self):
        self.records = {}
        self.logs = {}
        self.fail = None

    def leads(self):
        return True

    def fence(self):
        pass

    def load(self, table):
        return iter([body for (kind, _), body in self.records.items() if kind == table])

    def commit(self, batch):
        failure, self.fail = self.fail, None
        if failure != "before":
            self._apply(batch)
        if failure:
            raise StoreError("the connection was lost")

    def _apply(self, batch):
        for key, body in batch.records.items():
            if body is None:
                self.records.pop(key, None)
            else:
                self.records[key] = body
        for row in batch.appended:
            entries = self.logs.setdefault(row.log, [])
            entries.append((entries[-1][0] + 1 if entries else 1, row))
        for log, keep in batch.trimmed.items():
            self.logs[log] = self.logs.get(log, [])[-keep:]

    def read_log(self, log, subjects, limit, before):
        return [
            (number, row.body)
            for number, row in reversed(self.logs.get(log, []))
            if set(subjects) <= set(row.subjects) and (before is None or number < before)
        ][:limit]


class InlineExecutor(Executor):
    """No thread, so a run repeats exactly."""

    def submit(self, function, /, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


def memory_ledger(store=None, clock=None):
    """Use with `async with`."""
    ledger = Ledger(store or MemoryStore(), clock or ManualClock(), executor=InlineExecutor())
    return ledger.running()


@contextlib.asynccontextmanager
async def reconciler(config=None, store=None, clock=None):
    """The whole application without sockets or periodic jobs: its parts, and an admin's client."""
    async with memory_ledger(store, clock) as ledger:
        parts = Parts(config or ServerConfig(), ledger)
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(build(parts, NoAuth(TokenAuth(ledger)))),
            base_url="http://moorage.test",
            headers={"X-Auth-Token": "admin", "OpenStack-API-Version": "placement 1.39"},
            verify=False,
        ) as http:
            yield parts, http


def uuid_of(name):
    return str(uuid.uuid5(uuid.NAMESPACE_DNS, name))


def provider(name, parent=None, traits=(), **inventories):
    """`provider("h1-numa0", root, VCPU=8)`. An inventory is a total or an Inventory."""
    return Provider(
        uuid_of(name),
        name,
        root=parent.root if parent else uuid_of(name),
        parent=parent and parent.uuid,
        traits=frozenset(traits),
        inventories={k: Inventory(v) if isinstance(v, int) else v for k, v in inventories.items()},
    )


def consumer(name, held, type="INSTANCE"):
    """`consumer("vm", {"h1-numa0": {"VCPU": 2}})`, with providers by name."""
    rows = rows_of({uuid_of(each): amounts for each, amounts in held.items()})
    return Consumer(uuid_of(name), "project", "user", rows, type)


def random_write(rng, draft):
    host, guest = (f"{kind}{rng.randrange(count)}" for kind, count in (("p", 5), ("vm", 20)))
    old = draft.get(PROVIDERS, uuid_of(host))
    if old is None:
        draft.put(PROVIDERS, provider(host, VCPU=1000))
    elif (choice := rng.random()) < 0.1 and not old.used:
        draft.delete(PROVIDERS, old.uuid)
    elif choice < 0.2:
        draft.put(PROVIDERS, replace(old, traits=frozenset([f"CUSTOM_{rng.randrange(9)}"])))
    elif choice < 0.5:
        draft.delete(CONSUMERS, uuid_of(guest))
    else:
        write_claims(draft, [consumer(guest, {host: {"VCPU": rng.randint(1, 9)}})])
