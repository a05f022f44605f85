"""The JSON answer of GET /allocation_candidates, at each microversion.

A batch of candidates differs only in its UUIDs, so it is encoded once with gaps for them. The
summaries of a tree are encoded once for each state of that tree.
"""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from moorage_reconciler.api.placement import versions
from moorage_reconciler.api.placement.exchange import encode
from moorage_reconciler.model.fleet import Steps
from moorage_reconciler.model.names import CUSTOM_PREFIX
from moorage_reconciler.model.provider import Provider
from moorage_reconciler.search.candidates import Answer, Batch
from moorage_reconciler.search.demand import Demand
from moorage_reconciler.search.site import Site

_GAP = "@"
"""No class or suffix can have it."""
_SITES_PER_STEP = 128
_PIECE_BYTES = 100_000


def encode_answer(answer: Answer, version: int) -> Steps[list[bytes]]:
    body = _Pieces()
    yield from body.add(b'{"allocation_requests":[', _requests(answer, version))
    if version >= versions.NESTED_CANDIDATES:
        summaries = _whole_trees(answer)
    else:
        summaries = _providers_used(answer, version)
    yield from body.add(b'],"provider_summaries":{', summaries)
    return body.close(b"}}")


class _Pieces:
    """Gathers fragments into pieces big enough to be worth a write each."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._pending: list[bytes] = []
        self._size = 0

    def add(self, opening: bytes, fragments: Iterable[bytes]) -> Steps[None]:
        self._pending.append(opening)
        separator = b""
        for fragment in fragments:
            if fragment:
                self._pending += (separator, fragment)
                separator = b","
                self._size += len(fragment)
            if self._size > _PIECE_BYTES:
                self._flush()
            yield

    def close(self, closing: bytes) -> list[bytes]:
        self._pending.append(closing)
        self._flush()
        return self._pieces

    def _flush(self) -> None:
        self._pieces.append(b"".join(self._pending))
        self._pending, self._size = [], 0


def _requests(answer: Answer, version: int) -> Iterator[bytes]:
    for batch in answer.batches:
        if len(batch.sites) == 1:
            uuids = [batch.sites[0].uuids[place] for place in batch.solution]
            yield encode(_request(answer.demand, uuids, version))
            continue
        gaps = [f"{_GAP}{place}{_GAP}" for place in batch.solution]
        template = encode(_request(answer.demand, gaps, version)).decode()
        for sites in _in_steps(batch.sites):
            yield _filled(template, sites)


def _request(demand: Demand, providers: Sequence[str], version: int) -> dict[str, Any]:
    held = demand.allocations(providers).items()
    if version < versions.ALLOCATIONS_BY_PROVIDER:
        rows = [{"resource_provider": {"uuid": uuid}, "resources": each} for uuid, each in held]
        return {"allocations": rows}
    request: dict[str, Any] = {"allocations": {uuid: {"resources": each} for uuid, each in held}}
    if version >= versions.MAPPINGS:
        request["mappings"] = demand.mappings(providers)
    return request


def _filled(template: str, sites: Sequence[Site]) -> bytes:
    """The template once for each site. Its gaps are filled a column at a time."""
    one = f"{template},".split(_GAP)
    parts = one * len(sites)
    columns: dict[str, list[str]] = {}
    for at in range(1, len(one), 2):
        if one[at] not in columns:
            place = int(one[at])
            columns[one[at]] = [site.uuids[place] for site in sites]
        parts[at :: len(one)] = columns[one[at]]
    parts[-1] = parts[-1].removesuffix(",")
    return "".join(parts).encode()


def _whole_trees(answer: Answer) -> Iterator[bytes]:
    """The summaries of every tree that gives a resource."""
    snapshot = answer.snapshot
    sites: dict[Site, None] = {}
    lenders: set[str] = set()
    for n, batch in enumerate(answer.batches, 1):
        own = batch.sites[0].layout.own
        giving = _giving_places(answer.demand, batch)
        if min(giving) < own:
            sites.update(dict.fromkeys(batch.sites))
        for place in giving:
            if place >= own:
                lenders.update([site.uuids[place] for site in batch.sites])
        if n % _SITES_PER_STEP == 0:
            yield b""
    for uuid in sorted(lenders):
        sites[snapshot.site_of(snapshot.lenders[uuid].root.uuid)] = None
    for some in _in_steps(list(sites)):
        yield b",".join([site.encoded or _encode_tree(site) for site in some])


def _encode_tree(site: Site) -> bytes:
    summaries = {
        uuid: _summary(provider, provider.inventories, versions.LATEST)
        for uuid, provider in site.tree.providers.items()
    }
    site.encoded = encode(summaries)[1:-1]
    return site.encoded


def _providers_used(answer: Answer, version: int) -> Iterator[bytes]:
    """Before nesting, only the providers that give a resource are summarised."""
    asked = {name for need in answer.demand.needs for name, _ in need.resources}
    done: set[str] = set()
    for batch in answer.batches:
        giving = _giving_places(answer.demand, batch)
        for sites in _in_steps(batch.sites):
            summaries = {}
            for site, place in ((site, place) for site in sites for place in giving):
                if site.uuids[place] not in done:
                    provider = site.provider(place, answer.snapshot.lenders)
                    shown = provider.inventories if version >= versions.ALL_CLASSES else asked
                    summaries[provider.uuid] = _summary(provider, shown, version)
                    done.add(provider.uuid)
            yield encode(summaries)[1:-1]


def _summary(provider: Provider, shown: Collection[str], version: int) -> dict[str, Any]:
    resources = {
        name: {"capacity": inventory.capacity, "used": provider.used.get(name, 0)}
        for name, inventory in provider.inventories.items()
        if name in shown
    }
    summary: dict[str, Any] = {"resources": resources}
    if version >= versions.CANDIDATES_TRAITS:
        summary["traits"] = _in_order(provider.traits)
    if version >= versions.NESTED_CANDIDATES:
        summary["parent_provider_uuid"] = provider.parent
        summary["root_provider_uuid"] = provider.root
    return summary


@functools.lru_cache(maxsize=1024)
def _in_order(traits: frozenset[str]) -> tuple[str, ...]:
    return tuple(sorted(traits, key=lambda name: (name.startswith(CUSTOM_PREFIX), name)))


def _giving_places(demand: Demand, batch: Batch) -> list[int]:
    wants = zip(demand.needs, batch.solution, strict=True)
    return list({place for need, place in wants if need.resources})


def _in_steps(sites: Sequence[Site]) -> Iterator[Sequence[Site]]:
    return (sites[at : at + _SITES_PER_STEP] for at in range(0, len(sites), _SITES_PER_STEP))
