"""Looking up everything that a request names."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple, TypeVar

from moorage_common.typed import name_meant
from moorage_common.wire.base import MAX_AMOUNT, FieldProblem
from moorage_common.wire.first_boot import Seed
from moorage_common.wire.instances import MOST_NETWORKS, NewInstance
from moorage_reconciler.instances.catalogue import find_entry
from moorage_reconciler.instances.first_boot import seed_for
from moorage_reconciler.instances.groups.service import group_called
from moorage_reconciler.instances.sources import Asker, Sources
from moorage_reconciler.model.catalogue import (
    FLAVORS,
    VOLUMES,
    Flavor,
    Image,
    Network,
    Volume,
)
from moorage_reconciler.model.errors import Conflict, Invalid, NotFound, Stale, Unavailable
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.instance import INSTANCES_BY_PORT, INSTANCES_BY_VOLUME, Request, Size
from moorage_reconciler.model.table import Index
from moorage_reconciler.scheduling.shape import KnownShapes, Shape, boot_image

R = TypeVar("R")
_Asked = list[tuple[str, asyncio.Task[R | Invalid]]]

LOOK_UP_SECONDS = 20.0
"""Less than a client waits."""

_HOSTS_BY_ZONE = Index(HOSTS, lambda host: (host.topology.zone,) if host.topology.zone else ())


class Found(NamedTuple):
    """What the sources have of a request. It is looked up before the write, which cannot wait."""

    image: Image | None
    networks: tuple[Network, ...]
    volumes: tuple[Volume, ...]
    problems: tuple[FieldProblem, ...]


async def look_up(sources: Sources, asker: Asker, wanted: NewInstance) -> Found:
    """Raises Unavailable if a source cannot say."""
    if not (wanted.image or wanted.networks or wanted.ports or wanted.volumes):
        return Found(None, (), (), ())
    async with _in_time(), _Search(asker) as search:
        images = search.begin(sources.images.find, *filter(None, [wanted.image]))
        named = search.begin(sources.networks.find, *wanted.networks)
        ports = search.begin(sources.networks.find_port, *wanted.ports)
        first = functools.partial(sources.volumes.find, boots=not wanted.image)
        disks = search.begin(first, *wanted.volumes[:1])
        disks += search.begin(sources.volumes.find, *wanted.volumes[1:])
    image, problems = next(iter(search.found("image", images)), None), search.problems
    networks = search.found("networks", named) + search.found("ports", ports, lambda e: e.port)
    volumes = search.found("volumes", disks, lambda each: each.key)
    if len(wanted.networks + wanted.ports) > MOST_NETWORKS:
        message = f"an instance has at most {MOST_NETWORKS} networks and ports"
        problems.append(FieldProblem("ports", message))
    if not wanted.image and len(volumes) == len(wanted.volumes):
        for root in (each for each in volumes[:1] if each.id and not each.image):
            message = f"volume {root.name!r} is not bootable, and there is no image"
            problems.append(FieldProblem("volumes[0]", message))
    if wanted.launcher == "external" and (
        any(e.id for e in networks) or any(e.id for e in volumes)
    ):
        message = "an external launcher binds its ports and attaches its volumes itself"
        problems.append(FieldProblem("launcher", message))
    return Found(image, networks, volumes, tuple(problems))


class _Search:
    """All at once: one after another, the largest request would be too slow for a busy cloud."""

    def __init__(self, asker: Asker) -> None:
        self._asker = asker
        self._tasks: list[asyncio.Task[object]] = []
        self.problems: list[FieldProblem] = []

    async def __aenter__(self) -> "_Search":
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await asyncio.gather(*self._tasks)
        finally:
            for task in self._tasks:
                task.cancel()

    def begin(self, source: Callable[[Asker, str], Awaitable[R]], *refs: str) -> _Asked[R]:
        async def find(ref: str) -> R | Invalid:
            try:
                return await source(self._asker, ref)
            except Invalid as error:
                return error

        asked = [(ref, asyncio.create_task(find(ref))) for ref in refs]
        self._tasks += [task for _, task in asked]
        return asked

    def found(
        self, field: str, asked: _Asked[R], identity: Callable[[R], str] = lambda _: ""
    ) -> tuple[R, ...]:
        found: list[R] = []
        for position, (ref, task) in enumerate(asked):
            place = field if field == "image" else f"{field}[{position}]"
            if isinstance(each := task.result(), Invalid):
                self.problems.append(FieldProblem(place, str(each)))
                continue
            if identity(each) and identity(each) in map(identity, found):
                self.problems.append(FieldProblem(place, f"{field[:-1]} {ref!r} is listed twice"))
            found.append(each)
        return tuple(found)


async def find_volume(sources: Sources, asker: Asker, ref: str) -> Volume | Invalid:
    """The refusal is for the write to raise: a repeated request finds its own volume in use."""
    try:
        async with _in_time():
            return await sources.volumes.find(asker, ref)
    except Invalid as error:
        return Invalid(str(error), fields=[FieldProblem("volume", str(error))])


@contextlib.asynccontextmanager
async def _in_time() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(LOOK_UP_SECONDS):
            yield
    except TimeoutError:
        why = f"what it names could not be looked up in {LOOK_UP_SECONDS:g} s; nothing was done"
        raise Unavailable(why, code="SOURCE_UNAVAILABLE", retry_after=5) from None


def resolve(
    fleet: FleetView, project: str, wanted: NewInstance, found: Found, shapes: KnownShapes
) -> tuple[Request, Shape, Seed]:
    """Raises Invalid with every name that is unknown."""
    problems, flavor = list(found.problems), None
    try:
        flavor = find_flavor(fleet, wanted.flavor)
    except Invalid as error:
        problems[:0] = error.body.fields
    seed = seed_for(fleet, project, wanted, problems)
    if flavor and (found.image or found.volumes):
        problems += image_problems(Request(flavor, found.image, volumes=found.volumes), shapes)
    zone = wanted.availability_zone
    if zone and not fleet.find_one(_HOSTS_BY_ZONE, zone):
        zone = name_meant(zone, filter(None, (each.topology.zone for each in fleet.all(HOSTS))))
        if zone is None:
            problems.append(FieldProblem("availabilityZone", "there is no such availability zone"))
    if (group := wanted.placement_group) and not group_called(fleet, project, group):
        problems.append(FieldProblem("placementGroup", f"there is no placement group {group!r}"))
        if len(problems) == 1:  # It may be another project's, and those answer 404.
            raise NotFound(problems[0].message, fields=problems)
    if problems or flavor is None:
        raise Invalid("; ".join(dict.fromkeys(each.message for each in problems)), fields=problems)
    for volume in found.volumes:
        check_free(fleet, volume)
    for port in (each.port for each in found.networks if each.port):
        if holder := fleet.find_one(INSTANCES_BY_PORT, port):
            raise Conflict(f"port {port} is used by instance {holder.id}", code="PORT_IN_USE")
    request = Request(flavor, found.image, found.networks, found.volumes, zone, seed != Seed())
    built = wanted.launcher == "moorage"
    shape = shapes.of(request, built=built)
    if built:
        check_buildable(flavor, shape.size)
    return request, shape, seed


def image_problems(request: Request, shapes: KnownShapes) -> list[FieldProblem]:
    """Where the flavor does not suit what the guest boots. One with no disk takes any."""
    if (image := boot_image(request)) is None:
        return []
    shape, needs = shapes.of(request, built=True), []
    if (has := shape.size.ram_mb) < image.min_ram_mb:
        needs.append(f"needs {image.min_ram_mb} MB of memory, and the flavor has {has}")
    if 0 < (has := shape.size.disk_gb) < image.min_disk_gb:
        needs.append(f"needs a disk of {image.min_disk_gb} GB, and the flavor has {has}")
    required = frozenset[str]().union(*shape.traits.required)
    needs += (f"contradicts the flavor on {e}" for e in sorted(required & shape.traits.forbidden))
    what = "image" if request.image else "volume"
    return [FieldProblem("flavor", f"{what} {image.name!r} {each}") for each in needs]


def find_flavor(fleet: FleetView, name: str) -> Flavor:
    try:
        return find_entry(fleet, FLAVORS, name)
    except Invalid as error:
        raise Invalid(str(error), fields=[FieldProblem("flavor", str(error))]) from None


def check_free(fleet: FleetView, volume: Volume) -> None:
    if holder := fleet.find_one(INSTANCES_BY_VOLUME, volume.key):
        message = f"volume {volume.name!r} is attached to instance {holder.id}"
        raise Conflict(message, code="VOLUME_IN_USE")
    if not volume.id and fleet.get(VOLUMES, volume.name) != volume:
        raise Stale(f"volume {volume.name!r} has just been changed")


def check_buildable(flavor: Flavor, size: Size) -> None:
    amounts = size.vcpus, size.ram_mb, size.disk_gb or 1
    if min(amounts) < 1 or max(amounts) > MAX_AMOUNT:
        message = f"flavor {flavor.name!r} does not describe a guest that a host can build"
        raise Invalid(message, fields=[FieldProblem("flavor", message)])
