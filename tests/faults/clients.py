"""Clients that claim, release and read without a pause, and write down all that they are told."""

import contextlib
import random
import threading
import time
import uuid

import httpx

from tests.faults.history import History, Listing, Offer, Write
from tests.support.claims import add_provider, claim
from tests.support.waiting import until

WRITERS = 4
CAPACITIES = (1, 1, 2, 4)
_SEARCH = "/allocation_candidates?resources=PGPU:1"


class Clients:
    """Writers go through the balancer. It hides a sick reconciler, so each has a reader too."""

    def __init__(self, cluster, *, directly=True):
        with cluster.client() as http:
            made = {add_provider(http, f"h{i}", PGPU=n): n for i, n in enumerate(CAPACITIES)}
        self.history = History(made)
        self.granted = 0
        self.failed = []
        """Requests that got no answer, or 503."""
        self.odd = []
        self._cluster = cluster
        self._stopping = threading.Event()
        work = [(self._write, seed) for seed in range(WRITERS)]
        work += [(self._watch, server) for server in cluster.servers if directly]
        self._threads = [threading.Thread(target=self._guarded, args=each) for each in work]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def flow(self, claims=20):
        target = self.granted + claims
        until(lambda: self.odd or self.granted >= target, "claims to be granted", seconds=120)
        assert self.odd == [], self.odd

    def _guarded(self, work, argument):
        try:
            work(argument)
        except Exception as error:
            self.odd.append(repr(error))

    def _write(self, seed):
        chance, held, unsure = random.Random(seed), [], set()
        while not self._stopping.is_set():
            # The balancer spreads connections, so a read mostly goes elsewhere than its write.
            with self._cluster.client() as writing, self._cluster.client() as reading:
                for _ in range(10):
                    if held and (len(held) > 1 or chance.random() < 0.5):
                        provider = held[0][1]
                        if self._release(writing, *held[0]) is not None:
                            held.pop(0)
                    else:
                        consumer = str(uuid.uuid4())
                        provider = chance.choice(list(self.history.capacity))
                        if done := self._claim(writing, consumer, provider):
                            held.append((consumer, provider))
                        elif done is None:
                            unsure.add(consumer)
                    for found in unsure & self._read(reading, provider, chance):
                        unsure.remove(found)
                        held.append((found, provider))
                    if self._stopping.wait(0.01):
                        return

    def _watch(self, server):
        chance = random.Random(0)
        with self._cluster.client(server) as http:
            while not self._stopping.wait(0.03):
                self._read(http, chance.choice(list(self.history.capacity)), chance)

    def _claim(self, http, consumer, provider):
        times, answer = self._ask(lambda: claim(http, provider, consumer, PGPU=1)[1], 204, 409)
        done = answer and answer.is_success
        self.history.claims.append(Write(consumer, provider, *times, done))
        self.granted += bool(done)
        return done

    def _release(self, http, consumer, provider):
        times, answer = self._ask(lambda: http.delete(f"/allocations/{consumer}"), 204, 404)
        done = answer and answer.is_success
        self.history.releases.append(Write(consumer, provider, *times, done))
        return done

    def _read(self, http, provider, chance):
        if chance.random() < 0.3:
            times, answer = self._ask(lambda: http.get(_SEARCH), 200)
            if answer:
                offered = frozenset(answer.json()["provider_summaries"])
                self.history.offers.append(Offer(*times, offered))
            return set()
        path = f"/resource_providers/{provider}/allocations"
        times, answer = self._ask(lambda: http.get(path), 200)
        found = frozenset(answer.json()["allocations"] if answer else ())
        if answer:
            self.history.listings.append(Listing(provider, *times, found))
        return found

    def _ask(self, request, *expected):
        """When it began and ended, and the answer unless the outcome is unknown."""
        began, answer = time.monotonic(), None
        with contextlib.suppress(httpx.TransportError):
            answer = request()
        times = (began, time.monotonic())
        if answer and answer.status_code in expected:
            return times, answer
        said = answer and f"{answer.request.method} {answer.status_code} {answer.text}"
        away = answer is None or (answer.status_code == 503 and "Retry-After" in answer.headers)
        (self.failed if away else self.odd).append(said or "no answer")
        self._stopping.wait(0.1)
        return times, None
