"""Simulated agents, cheap enough that one process runs 100,000.

Each has its own credential, and speaks the real sync protocol with the real agent's timing and
backoff. Everything about a host follows from its number, so none keeps its domains in memory.
"""

import asyncio
import functools
import hashlib
import random
import resource
import time
from collections import Counter
from collections.abc import Sequence
from types import SimpleNamespace

import msgspec
from msgspec.structs import replace

from benchmarks.placement.client import Connection, http_request
from benchmarks.placement.errors import require
from benchmarks.placement.loading import claim_body
from moorage_agent.sync import Backoff, asked_delay
from moorage_common.errors import ApiError
from moorage_common.wire.base import ErrorBody
from moorage_common.wire.domain import Domain, DomainList, MemoryRange
from moorage_common.wire.enrolment import ENROL_PATH, SECRET_PREFIX, Enrolment, hash_secret
from moorage_common.wire.sync import SYNC_PATH, Report, SyncRequest, SyncResponse, digest
from moorage_common.wire.tree import HostTree
from moorage_reconciler.model.host import provider_uuid
from tests.support.agents import host_tree, nic

INTERVAL = 60.0
GUESTS = 20
HOSTS_IN_A_RACK = 40
SIZES = ((1, 1024, 10), (2, 2048, 10), (2, 4096, 20), (4, 8192, 20), (4, 16384, 40))
"""vCPUs, memory and disk. A host's guests take turns at them, and at its two NUMA nodes."""
_FILES_TO_SPARE = 500

_decode_answer = msgspec.json.Decoder(SyncResponse).decode


def target(url: str) -> SimpleNamespace:
    return SimpleNamespace(name="moorage", url=url, timeout=30)


def request_as(token: str, method: str, path: str, body: object = None) -> bytes:
    return http_request(method, path, body).replace(b"admin", token.encode(), 1)


def _uuid(seed: str) -> str:
    digits = hashlib.blake2s(seed.encode(), digest_size=16).hexdigest()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


@functools.cache
def _tree_in(rack: str) -> tuple[HostTree, str]:
    devices = [nic(f"0000:{node}1:00.0", vfs=8, node=node) for node in (0, 1)]
    tree = host_tree(cpus=32, memory_mb=131072, devices=devices, rack=rack)
    return tree, digest(tree)


class SimHost:
    def __init__(self, number: int) -> None:
        self.name = f"host{number:06}"
        self.id = _uuid(self.name)
        self.rack = f"rack{number // HOSTS_IN_A_RACK:04}"
        self.secret = SECRET_PREFIX + _uuid(self.id)
        self.boot_id = _uuid(self.secret)
        self.tree, self.tree_digest = _tree_in(self.rack)

    def guests(self) -> list[str]:
        return sorted(_uuid(f"{self.id}/{n}") for n in range(GUESTS))

    def provider(self, key: str) -> str:
        return provider_uuid(self.id, key)

    def domains(self) -> DomainList:
        domains = []
        for n, uuid in enumerate(self.guests()):
            vcpus, memory_mb, disk_gb = SIZES[n % len(SIZES)]
            name, memory = f"{self.name}-vm{n}", (MemoryRange(memory_mb),)
            domains.append(Domain(uuid, name, "running", vcpus, memory, disk_gb=disk_gb))
        return DomainList(tuple(domains))

    def claims(self) -> dict[str, object]:
        def claim(n: int) -> dict[str, object]:
            vcpus, memory_mb, disk_gb = SIZES[n % len(SIZES)]
            node, root = self.provider(f"numa{n % 2}"), self.provider("root")
            return claim_body(
                {node: {"VCPU": vcpus, "MEMORY_MB": memory_mb}, root: {"DISK_GB": disk_gb}}
            )

        return {uuid: claim(n) for n, uuid in enumerate(self.guests())}


class Line:
    """A connection. Like the real client, it tries the next reconciler when one fails."""

    def __init__(self, urls: Sequence[str]) -> None:
        self._urls = urls
        self._turn = asyncio.Lock()
        self._connection = Connection(target(urls[0]))

    async def post(self, token: str, path: str, body: object) -> bytes:
        async with self._turn:
            try:
                status, answer = await self._connection.send(request_as(token, "POST", path, body))
            except (OSError, asyncio.IncompleteReadError):
                self.close()
                raise
            retry_after = self._connection.retry_after
            if status == 503:
                self.close()
        if status >= 400:
            raise ApiError(status, msgspec.json.decode(answer, type=ErrorBody), retry_after)
        return answer

    def close(self) -> None:
        self._connection.close()
        self._urls = [*self._urls[1:], self._urls[0]]
        self._connection = Connection(target(self._urls[0]))


class Agent:
    def __init__(self, number: int, line: Line, tally: Counter[str]) -> None:
        self.host = host = SimHost(number)
        self.applied_at = 0.0
        self._line, self._tally = line, tally
        run_id = _uuid(host.boot_id)
        self._request = SyncRequest(host.id, host.name, host.boot_id, run_id, "0.1.0", INTERVAL)
        self._scans = 0
        self._domains_digest = ""

    async def enrol(self, join_token: str) -> None:
        host = self.host
        body = Enrolment(host.id, host.name, hash_secret(host.secret))
        await self._line.post(join_token, ENROL_PATH, body)

    async def report(self) -> bool:
        """One round: a ticket, the digests, and then whatever the reconciler lacks."""
        host, ticket = self.host, (await self._send(None)).ticket
        self._scans += 1
        self._domains_digest = self._domains_digest or digest(host.domains())
        report = Report(self._scans, host.tree_digest, self._domains_digest, {}, ticket)
        for _ in range(3):
            if (answer := await self._send(report)).applied:
                self.applied_at = time.monotonic()
                return True
            if "tree" in answer.need:
                report = replace(report, tree=host.tree)
            if "domains" in answer.need:
                report = replace(report, domains=host.domains())
        return False

    async def run(self, first_delay: float) -> None:
        backoff = Backoff(0.5, 30)
        await asyncio.sleep(first_delay)
        while True:
            asked = 0.0
            try:
                if await self.report():
                    backoff.reset()
                    await asyncio.sleep(INTERVAL * random.uniform(0.8, 1))
                    continue
            except ApiError as error:
                require(error.status in (429, 503), f"{self.host.name} was refused: {error}")
                self._tally["shed"] += 1
                asked = asked_delay(error)
            except (OSError, asyncio.IncompleteReadError):
                self._tally["failed"] += 1
            await asyncio.sleep(max(backoff.delay(), asked))

    async def _send(self, report: Report | None) -> SyncResponse:
        request = replace(self._request, report=report)
        return _decode_answer(await self._line.post(self.host.secret, SYNC_PATH, request))


class Agents:
    """Each has a connection of its own, as far as the limit on open files allows."""

    def __init__(self, hosts: int, *urls: str) -> None:
        self.tally: Counter[str] = Counter()
        self.lines = [Line(urls) for _ in range(min(hosts, raise_file_limit() - _FILES_TO_SPARE))]
        self.all = [Agent(n, self.lines[n % len(self.lines)], self.tally) for n in range(hosts)]

    async def run(self) -> None:
        """Until it is cancelled. They begin at random times within one interval."""
        try:
            async with asyncio.TaskGroup() as group:
                for each in self.all:
                    group.create_task(each.run(random.random() * INTERVAL))
        finally:
            self.close()

    def close(self) -> None:
        for line in self.lines:
            line.close()

    def heard_since(self, moment: float) -> int:
        return sum(each.applied_at > moment for each in self.all)

    async def reported_since(self, moment: float) -> float:
        """Wait until all have, and give the seconds since that moment of `time.monotonic`."""
        while self.heard_since(moment) < len(self.all):
            await asyncio.sleep(1)
        return max(each.applied_at for each in self.all) - moment


def raise_file_limit() -> int:
    """Call it before starting a reconciler, which inherits the limit."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most
