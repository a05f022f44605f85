"""What clients asked and were told, and a checker of whether one ledger could have told them so.

Every claim takes one unit of one provider for a new consumer. So each consumer has a time in which
it is certain to hold its unit, and a longer one in which it may.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple


class Write(NamedTuple):
    consumer: str
    provider: str
    began: float
    ended: float
    done: bool | None
    """False for a claim that was refused, or a release that found nothing. None is unknown."""


class Listing(NamedTuple):
    provider: str
    began: float
    ended: float
    consumers: frozenset[str]


class Offer(NamedTuple):
    """The providers that a search for one unit gave."""

    began: float
    ended: float
    providers: frozenset[str]


@dataclass
class History:
    capacity: dict[str, int]
    claims: list[Write] = field(default_factory=list)
    releases: list[Write] = field(default_factory=list)
    listings: list[Listing] = field(default_factory=list)
    offers: list[Offer] = field(default_factory=list)


class Problem(NamedTuple):
    kind: str
    detail: str


class Life(NamedTuple):
    consumer: str
    may_from: float
    certain_from: float
    certain_until: float
    may_until: float

    def certain_throughout(self, read):
        return self.certain_from < read.began and read.ended < self.certain_until

    def may_during(self, read):
        return self.may_from < read.ended and read.began < self.may_until


def check(history, stored):
    """`stored` is each provider's consumers at the end, as loaded anew from the database."""
    lives = defaultdict(dict)
    releases = defaultdict(list)
    for release in sorted(history.releases, key=lambda each: each.began):
        releases[release.consumer].append(release)
    problems = []
    for claim in history.claims:
        own = releases[claim.consumer]
        if claim.done is not False:
            lives[claim.provider][claim.consumer] = _life(claim, own)
        if claim.done and own and own[0].done is False and own[0].began > claim.ended:
            problems.append(Problem("lost write", f"{claim.consumer} was not there to release"))
    for provider, capacity in history.capacity.items():
        listings = [each for each in history.listings if each.provider == provider]
        problems += _at_the_end(lives[provider], listings, stored[provider])
        problems += _overbooked(provider, capacity, lives[provider], listings, stored[provider])
        for listing in listings:
            problems += _in_listing(lives[provider], listing)
        for offer in history.offers:
            problems += _in_offer(provider, capacity, lives[provider].values(), offer)
    return problems


def _life(claim, releases):
    """A claim of unknown outcome may yet arrive after a release that found nothing."""
    gone = [
        each.ended
        for each in releases
        if each.done or (each.done is False and claim.done and each.began > claim.ended)
    ]
    may_release = [each.began for each in releases if each.done is not False]
    return Life(
        claim.consumer,
        may_from=claim.began,
        certain_from=claim.ended if claim.done else math.inf,
        certain_until=min([*may_release, *gone], default=math.inf),
        may_until=min(gone, default=math.inf),
    )


def _at_the_end(lives, listings, stored):
    """What a read has shown must be durable too, even if its writer never learnt of it."""
    shown = set().union(*(each.consumers for each in listings))
    for consumer, life in lives.items():
        known = life.certain_from < math.inf or consumer in shown
        if known and life.certain_until == math.inf and consumer not in stored:
            yield Problem("lost write", f"the claim of {consumer} is not stored")
        if life.may_until < math.inf and consumer in stored:
            yield Problem("lost write", f"{consumer} was released, and is stored")
    for consumer in (stored | shown) - lives.keys():
        yield Problem("refused write", f"{consumer} exists, though no claim of it was granted")


def _overbooked(provider, capacity, lives, listings, stored):
    certain = [each for each in lives.values() if each.certain_from < each.certain_until]
    steps = [(each.certain_from, 1) for each in certain]
    steps += [(each.certain_until, -1) for each in certain]
    held, most = 0, max([len(stored), *(len(each.consumers) for each in listings)])
    for _, step in sorted(steps):
        most = max(most, held := held + step)
    if most > capacity:
        yield Problem("double booking", f"{most} held the {capacity} of {provider} at once")


def _in_listing(lives, listing):
    for consumer, life in lives.items():
        if consumer not in listing.consumers:
            if life.certain_throughout(listing):
                yield Problem("stale read", f"{consumer} is missing at {listing.began}")
        elif not life.may_during(listing):
            yield Problem("stale read", f"{consumer} is shown at {listing.began}")


def _in_offer(provider, capacity, lives, offer):
    if provider in offer.providers:
        if sum(each.certain_throughout(offer) for each in lives) >= capacity:
            yield Problem("stale read", f"{provider} is offered when full, at {offer.began}")
    elif sum(each.may_during(offer) for each in lives) < capacity:
        yield Problem("stale read", f"{provider} is not offered with room, at {offer.began}")
