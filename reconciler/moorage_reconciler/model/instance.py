"""Instances: guests as their project sees them. An instance's ID is its consumer's UUID."""

import hashlib
from enum import StrEnum
from typing import Any, Literal

from msgspec.structs import force_setattr

from moorage_common.wire.builds import Step, Task, TaskProgress
from moorage_common.wire.instances import EventResult, Launcher
from moorage_reconciler.model.catalogue import CATALOGUE_TABLES, Flavor, Image, Network, Volume
from moorage_reconciler.model.consumer import CONSUMERS, Consumer
from moorage_reconciler.model.evacuation import GuestEvacuation
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.provider import shared
from moorage_reconciler.model.table import Index, Log, Record, Table
from moorage_reconciler.model.wishes import MoveWish, VolumeWish, Wish, WishOutcome

Status = Literal["BUILD", "RESERVED", "ACTIVE", "ERROR"]


class FaultCode(StrEnum):
    NO_VALID_HOST = "NO_VALID_HOST"
    BUILD_FAILED = "BUILD_FAILED"
    HOST_LOST = "HOST_LOST"
    """Its host fell silent, and may have started the guest."""
    RESERVATION_EXPIRED = "RESERVATION_EXPIRED"
    GUEST_GONE = "GUEST_GONE"


class Fault(Record, frozen=True):
    code: FaultCode
    message: str
    """Fit for the tenant."""
    detail: str = ""
    """For administrators."""
    at: float = 0.0


class Size(Record, frozen=True, array_like=True):
    vcpus: int = 0
    ram_mb: int = 0
    disk_gb: int = 0


class Request(Record, frozen=True):
    """What was asked for, copied from the catalogue so that later changes there leave it alone."""

    flavor: Flavor
    image: Image | None = None
    networks: tuple[Network, ...] = ()
    volumes: tuple[Volume, ...] = ()
    zone: str | None = None
    has_seed: bool = False
    """Whether it gave SSH keys or user data."""


class Instance(Record, frozen=True):
    """What is wanted, and from `built_at` on, a summary of how its attempts have gone."""

    id: str
    project: str
    name: str
    status: Status
    group: str | None = None
    """The ID of its placement group."""
    user: str = ""
    launcher: Launcher = "adopted"
    request: Request | None = None
    """None for an adopted domain."""
    size: Size = Size()
    created_at: float = 0.0
    plugged: tuple[str, ...] = ()
    deleting: bool = False
    built_at: float = 0.0
    """When its agent said that it runs."""
    host: str | None = None
    """That of the attempt that owns its claim."""
    alternates: tuple[str, ...] = ()
    tried: tuple[str, ...] = ()
    """The hosts that failed to build it."""
    late_hosts: tuple[str, ...] = ()
    """Those that came into service during its launch, which may not use them."""
    expires_at: float | None = None
    delete_ordered: bool = False
    fault: Fault | None = None
    """While it is BUILD, why the last host failed."""
    wish: Wish | None = None
    """The one thing that it is doing."""
    outcome: WishOutcome | None = None
    """That of its last wish."""
    stopped: bool = False
    """Whether it is wanted off. Then it does not start again when its host reboots."""
    seen_off: bool = False
    """Whether it was off at its host's last word. A dead host cannot be asked again."""
    evacuation: GuestEvacuation | None = None
    restored: bool = False
    """A backup had it in the middle of something, so its guest may be on any host."""

    @property
    def is_pending(self) -> bool:
        """Whether it waits for the scheduler."""
        return self.status == "BUILD" and self.host is None and not self.deleting

    @property
    def error(self) -> FaultCode | None:
        return self.fault.code if self.fault and self.status == "ERROR" else None

    @property
    def uses_quota(self) -> bool:
        return self.status != "ERROR" or self.error is FaultCode.HOST_LOST

    @property
    def holds_attachments(self) -> bool:
        """A guest that is gone keeps its ports and volumes: an undo or a restore may revive it."""
        return self.uses_quota or self.error is FaultCode.GUEST_GONE

    @property
    def held_volumes(self) -> tuple[Volume, ...]:
        volumes = self.request.volumes if self.request and self.holds_attachments else ()
        if isinstance(self.wish, VolumeWish) and self.wish.action == "attach":
            return (*volumes, self.wish.volume)
        return volumes

    @property
    def attached_volumes(self) -> list[str]:
        has_any = self.wish or (self.request and self.request.volumes)
        return [each.key for each in self.held_volumes] if has_any else []

    @property
    def taken_ports(self) -> list[str]:
        networks = self.request.networks if self.request else ()
        return [e.port for e in networks if e.port] if networks and self.holds_attachments else []

    @property
    def has_links(self) -> bool:
        """Whether it names a network or a volume of another service."""
        if (request := self.request) is None or not (request.networks or request.volumes):
            return isinstance(self.wish, VolumeWish) and bool(self.wish.volume.id)
        return any(e.id for e in request.networks) or any(
            e.id for e in (*request.volumes, *self.held_volumes)
        )

    @property
    def macs(self) -> tuple[str, ...]:
        """Locally administered, and the same on whichever host builds it."""
        return tuple(
            each.mac or "52:" + hashlib.sha256(f"{self.id}/{n}".encode()).digest()[:5].hex(":")
            for n, each in enumerate(self.request.networks if self.request else ())
        )


class Attempt(Record, frozen=True):
    """A guest's presence on one host. It lasts while it owns the claim or its order is open."""

    instance: str
    host: str
    id: str = ""
    """Given when it is first saved."""
    order: Literal["run", "abandon", "delete"] | None = None
    """What its host has yet to finish. That can outlive the instance."""
    ordered_at: float = 0.0
    may_start: bool = False
    """Whether a guest can have run. It is never taken back."""
    owns_claim: bool = False
    state: Literal["building", "ready", "cleaned"] = "building"
    step: Step | None = None
    ports: dict[str, str] = {}
    """The provider of each VF and each other need of its networks, by the suffix of its group."""
    task: Task | None = None
    """What its host has to do for the instance's wish."""
    task_progress: TaskProgress | None = None
    claim: str | None = None
    """The `MIGRATION` consumer that holds a share for it. That goes when it does."""
    left: str | None = None
    """The trip that ended on another host, so that `abandon` covers even an active guest."""
    adopted: bool = False
    """It is what a move of an adopted guest has left behind."""
    evacuated: bool = False
    """Another host has taken its disk, so nothing waits for this one, whatever it has listed."""

    @property
    def is_ordered(self) -> bool:
        return bool(self.order or self.task)

    @property
    def key(self) -> str:
        return f"{self.host}/{self.id}"


class InService(Record, frozen=True):
    """A host that launches may use. A restored database thus knows where they can have gone."""

    host: str


class Receipt(Record, frozen=True):
    """What an idempotency key was used for."""

    key: str
    digest: str
    instance: str
    at: float
    for_a_day: bool = False
    """Otherwise it is kept while the instance exists."""


class Event(Record, frozen=True):
    at: float
    instance: str
    project: str
    name: str
    result: EventResult
    host: str | None = None
    """Its name at the time."""
    error: str | None = None
    detail: str | None = None


class Notice(Record, frozen=True):
    """The end of a launch, kept until the webhook has taken it."""

    id: str
    at: float
    instance: Instance
    host: str | None


REPEATED_IN_INSTANCES = ("project", "user", "host", "size")


def _compact(each: Instance) -> Instance:
    for name in REPEATED_IN_INSTANCES:
        force_setattr(each, name, shared(getattr(each, name)))
    return each


INSTANCES = Table("instance", Instance, key=lambda instance: instance.id, from_store=_compact)
INSTANCES_BY_GROUP = Index(INSTANCES, lambda each: (each.group,) if each.group else ())
INSTANCES_BY_PROJECT = Index(INSTANCES, lambda each: (each.project,))
INSTANCES_BY_STATUS = Index(INSTANCES, lambda each: (each.status,))
INSTANCES_BY_VOLUME = Index(INSTANCES, lambda each: each.attached_volumes)
INSTANCES_BY_PORT = Index(INSTANCES, lambda each: each.taken_ports)


def _stages_of_move(instance: Instance) -> tuple[str, ...]:
    """Only one that is `active` loads its hosts, so only those count against the caps."""
    if not isinstance(wish := instance.wish, MoveWish):
        return ()
    if wish.trip is None:
        return ("queued",)
    return ("begun", "active") if wish.trip.stage in ("receiving", "sending") else ("begun",)


MOVES = Index(INSTANCES, _stages_of_move)
EVACUATIONS = Index(INSTANCES, lambda each: ("open",) if each.evacuation else ())

ATTEMPTS = Table("attempt", Attempt, key=lambda attempt: attempt.key)
ATTEMPTS_BY_INSTANCE = Index(ATTEMPTS, lambda each: (each.instance,))
ATTEMPTS_BY_CLAIM = Index(ATTEMPTS, lambda each: (each.claim,) if each.claim else ())
ORDERS_BY_HOST = Index(ATTEMPTS, lambda each: (each.host,) if each.is_ordered else ())

IN_SERVICE = Table("in_service", InService, key=lambda each: each.host)
RECEIPTS = Table("receipt", Receipt, key=lambda receipt: receipt.key)
NOTICES = Table("notice", Notice, key=lambda notice: notice.id)

EVENTS = Log("instance_event", Event, lambda event: (event.instance,))

LAUNCH_TABLES: tuple[Table[Any], ...] = (
    INSTANCES,
    ATTEMPTS,
    IN_SERVICE,
    RECEIPTS,
    NOTICES,
    *CATALOGUE_TABLES,
)


def found_on(host: str, id: str) -> Attempt:
    """That of a guest that turned up there. Most are such, so it is stored only once it changes."""
    return Attempt(id, host, may_start=True, owns_claim=True)


def migration_claims(fleet: FleetView, id: str) -> list[Consumer]:
    """What a guest holds besides its own claim, while it moves and until both hosts are tidy."""
    uuids = (each.claim for each in fleet.find(ATTEMPTS_BY_INSTANCE, id))
    return [claim for uuid in uuids if uuid and (claim := fleet.get(CONSUMERS, uuid))]


def attempts_of(fleet: FleetView, id: str) -> list[Attempt]:
    instance, stored = fleet.get(INSTANCES, id), fleet.find(ATTEMPTS_BY_INSTANCE, id)
    if instance and instance.host and not any(each.owns_claim for each in stored):
        return [*stored, found_on(instance.host, id)]
    return stored
