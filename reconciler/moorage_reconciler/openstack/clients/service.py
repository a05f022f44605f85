"""One service of the catalog, at the best microversion that both sides know."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from operator import attrgetter
from typing import Any, TypeVar
from urllib.parse import parse_qs, urlencode

from msgspec import Struct, defstruct

from moorage_reconciler.openstack.clients.session import (
    CONCURRENCY,
    CloudError,
    Redirected,
    Session,
    unless,
)

A = TypeVar("A")
T = TypeVar("T")

OnProgress = Callable[[str, int, int], None]
"""Told what is being done, how much of it is done, and how much there is."""

Version = tuple[int, int]

_NO_VERSION = (0, 0)


def unwatched(_what: str, _done: int, _total: int) -> None:
    pass


class _Offer(Struct):
    """Placement says `max_version`, and Nova `version`."""

    max_version: str = ""
    version: str = ""


class _Offers(Struct):
    version: _Offer | None = None
    versions: list[_Offer] = []


class _Link(Struct):
    rel: str
    href: str


@dataclass(frozen=True)
class Service:
    session: Session
    name: str
    catalog_type: str
    url: str
    version: Version
    announced: bool = True
    """False if the service did not say which versions it has."""
    token: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def with_headers(self, headers: Mapping[str, str]) -> "Service":
        return replace(self, headers=headers)

    def acting_as(self, token: str | None) -> "Service":
        """With a caller's token. None is the session's own account."""
        return replace(self, token=token)

    async def call(
        self, method: str, path: str, answer: type[T], body: Any = None, at: Version | None = None
    ) -> T:
        headers = dict(self.headers)
        if self.version != _NO_VERSION:
            headers["OpenStack-API-Version"] = f"{self.catalog_type} {shown(at or self.version)}"
        return await self.session.call(
            self.name, method, self.url + path, answer, headers, body, self.token
        )

    async def get(self, path: str, key: str, kind: type[T]) -> T:
        """What the answer has under this key."""
        value: T = (await self.page(path, key, kind))[0]
        return value

    async def page(self, path: str, key: str, kind: Any) -> tuple[Any, str | None]:
        """With the link to the next page, if there is one."""
        found = await self.call("GET", path, _wrapper(key, kind))
        links = (link.href for link in found.links if link.rel == "next")
        return found.value, next(links, found.next)

    async def all_pages(
        self,
        path: str,
        query: Mapping[str, object],
        kind: type[list[T]],
        marker: str | None = None,
        progress: OnProgress = unwatched,
    ) -> list[T]:
        """Given the field that marks an item, it goes on past a page that has no link.

        Nova drops twins and hidden rows after it has cut a page, and a short page gets no link.
        """
        key = path.split("/")[1].removeprefix("os-").replace("-", "_")

        async def read(position: dict[str, list[str]]) -> tuple[list[T], str | None]:
            url = f"{path}?{urlencode({**query, **position}, doseq=True)}".rstrip("?")
            return await self.page(url, key, kind)

        items, link = await read({})
        followed = []
        while True:
            progress(f"reading {self.name}'s {key}", len(items), 0)
            if link is not None:
                # Only its query is taken: behind a proxy the link's host is often not reachable.
                if (position := parse_qs(link.partition("?")[2])) in followed:
                    raise CloudError(f"{self.name}'s pages of {path} go round in a circle")
                followed.append(position)
                found, link = await read(position)
            elif marker and items:
                mark = attrgetter(marker)
                beyond = await unless(HTTPStatus.BAD_REQUEST, read({"marker": [mark(items[-1])]}))
                if not (beyond and set(map(mark, beyond[0])).difference(map(mark, items))):
                    return items
                found, link = beyond
            else:
                return items
            items += found


@functools.cache
def _wrapper(key: str, kind: Any) -> Any:
    fields: Any = [("value", kind), ("links", list[_Link], []), ("next", str | None, None)]
    return defstruct("Answer", fields, rename={"value": key, "links": f"{key}_links"})


def shown(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


async def connect(session: Session, name: str, service_type: str, newest: Version) -> Service:
    url = await session.endpoint(service_type)
    # Nova's endpoint may end in a project's ID, below its version document.
    base, marker, _ = url.partition("/v2.1/")
    for place in (f"{base}{marker or '/'}", base + marker.rstrip("/")):
        with contextlib.suppress(Redirected):
            if found := await unless(404, session.call(name, "GET", place, _Offers, {})):
                break
    else:  # A proxy may not pass it on.
        return Service(session, name, service_type, url, newest, announced=False)
    offers = [found.version] if found.version else found.versions
    offered = [_parsed(each.max_version or each.version) for each in offers]
    best = max((each for each in offered if each[0] == newest[0]), default=None)
    if best is None:
        raise CloudError(
            f"{url} does not offer {name}'s API version {newest[0]} with microversions"
        )
    if service_type == "compute" and found.version is None and "/v2" not in url:
        url += "/v2.1"
    return Service(session, name, service_type, url, min(best, newest))


async def connect_to_cinder(session: Session, version: Version) -> Service:
    """Its endpoint may end in a project's ID, and its header does not use the catalog's name."""
    base = (url := await session.endpoint("block-storage")).partition("/v3")[0]
    offers = await session.call("Cinder", "GET", f"{base}/", _Offers, {})
    if not any(_parsed(each.version) >= version for each in offers.versions):
        raise CloudError(f"{url} does not offer Cinder's API version {shown(version)}")
    return Service(session, "Cinder", "volume", f"{base}/v3", version)


async def unversioned(session: Session, name: str, service_type: str, root: str) -> Service | None:
    """A service that needs no microversion, and that a cloud may lack. `root` is like `/v2`."""
    if not await session.offers(service_type):
        return None
    url = await session.endpoint(service_type)
    url += "" if f"{root}/" in f"{url}/" else root
    return Service(session, name, service_type, url, _NO_VERSION)


def _parsed(text: str) -> Version:
    major, _, minor = text.partition(".")
    return (int(major), int(minor)) if major.isdecimal() and minor.isdecimal() else (0, 0)


def counter(progress: OnProgress, what: str, total: int) -> Callable[[], None]:
    """A function to call after each of `total` steps."""
    steps = iter(range(1, total + 1))
    progress(what, 0, total)
    return lambda: progress(what, next(steps), total)


async def each_of(
    items: Iterable[A], work: Callable[[A], Awaitable[T]], step: Callable[[], None] = lambda: None
) -> list[T]:
    """The results in order. After a failure nothing more starts, and what had started ends."""
    pending = enumerate(items)
    results: dict[int, T] = {}
    failures: list[Exception] = []

    async def worker() -> None:
        for position, item in pending:
            if failures:
                return
            try:
                results[position] = await work(item)
                step()
            except Exception as error:
                failures.append(error)

    await asyncio.gather(*(worker() for _ in range(CONCURRENCY)))
    if failures:
        raise failures[0]
    return [results[position] for position in range(len(results))]
