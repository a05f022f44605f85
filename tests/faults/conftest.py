import random
import threading
import uuid

import httpx
import pytest

from tests.support.claims import add_provider, claim, holders
from tests.support.waiting import until

CLIENTS = 4
SLOTS = 6


class Traffic:
    """Clients that claim and release on a host too small for them all, and remember the answers.

    Each consumer is claimed once and released at most once, so the answers alone say which must be
    there at the end, which must not, and which may be either.
    """

    def __init__(self, servers):
        self.servers = servers
        self.scarce = add_provider(servers[0].http, "scarce", PGPU=SLOTS)
        self.roomy = add_provider(servers[0].http, "roomy", PGPU=10**6)
        self.held = {self.scarce: set(), self.roomy: set()}
        self.unsure = set()
        self.odd = []
        self.acknowledged = 0
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=[n]) for n in range(CLIENTS)]
        for thread in self._threads:
            thread.start()

    def flows(self):
        target = self.acknowledged + 10
        until(lambda: self.acknowledged >= target, "claims to be acknowledged")

    def stop(self):
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def verify(self, server):
        self.flows()
        self.stop()
        assert self.odd == []
        for provider, held in self.held.items():
            found = holders(server.http, provider).keys()
            assert held - found == set(), "acknowledged claims were lost"
            assert found - held - self.unsure == set(), "refused or released claims exist"
            usage = server.http.get(f"/resource_providers/{provider}/usages").json()["usages"]
            assert usage == {"PGPU": len(found)}
        assert len(holders(server.http, self.scarce)) <= SLOTS

    def _run(self, seed):
        chance, mine = random.Random(seed), []
        clients = [
            httpx.Client(base_url=each.url, headers=each.http.headers, timeout=3, verify=False)
            for each in self.servers
        ]
        while not self._stopping.wait(0.002):
            http = chance.choice(clients)
            if mine and chance.random() < 0.2:
                if self._release(http, mine[0]):
                    mine.pop(0)
                continue
            provider, consumer = chance.choice(list(self.held)), str(uuid.uuid4())
            if self._claim(http, provider, consumer) and provider == self.scarce:
                mine.append(consumer)

    def _claim(self, http, provider, consumer):
        """Whether it may exist."""
        status = self._status(lambda: claim(http, provider, consumer, PGPU=1)[1], (204, 409))
        if status == 204:
            self.held[provider].add(consumer)
            self.acknowledged += 1
            if provider == self.scarce and len(self.held[provider]) > SLOTS:
                self.odd.append("a GPU was granted twice")
        elif status is None:
            self.unsure.add(consumer)
        return status in (204, None)

    def _release(self, http, consumer):
        certain = consumer in self.held[self.scarce]
        self.held[self.scarce].discard(consumer)
        status = self._status(lambda: http.delete(f"/allocations/{consumer}"), (204, 404))
        if status == 404 and certain:
            self.odd.append(f"acknowledged claim {consumer} was not there to release")
        if status is None:
            self.unsure.add(consumer)
        elif status == 204:
            self.unsure.discard(consumer)
        return status is not None

    def _status(self, request, expected):
        """None when the outcome is unknown."""
        try:
            response = request()
        except httpx.TransportError:
            self._stopping.wait(0.05)
            return None
        if response.status_code == 503 and "Retry-After" in response.headers:
            self._stopping.wait(0.02)
            return None
        if response.status_code not in expected:
            self.odd.append(f"{response.status_code} {response.text}")
        return response.status_code


@pytest.fixture
def traffic():
    started = []
    yield lambda *servers: started.append(Traffic(servers)) or started[-1]
    for each in started:
        each.stop()
