"""What `reconcile` can ask for. Each list is written in order, as one transaction."""

from typing import NamedTuple

from msgspec.structs import replace

from moorage_common.wire.instances import EventResult
from moorage_reconciler.model.consumer import Consumer
from moorage_reconciler.model.instance import Attempt, Fault, Instance, Status
from moorage_reconciler.model.link import OutsideLink
from moorage_reconciler.model.plan import Plan


class SaveInstance(NamedTuple):
    """With the quota that it uses. It comes first, since other actions change the record."""

    instance: Instance


class SaveAttempt(NamedTuple):
    """One that owns the claim takes it from any other, and is the instance's host."""

    attempt: Attempt


class SaveLink(NamedTuple):
    link: OutsideLink


class RemoveLink(NamedTuple):
    link: OutsideLink


class SetStatus(NamedTuple):
    """With its event, and at the end of a launch, a notice for the webhook."""

    status: Status
    fault: Fault | None = None


class AddEvent(NamedTuple):
    name: str
    result: EventResult = "success"
    error: str | None = None
    detail: str | None = None


class RecordClaim(NamedTuple):
    """For a guest that already runs, so no limit can refuse it."""

    claim: Consumer


class GrantClaim(NamedTuple):
    """For room that it does not use yet. If that is refused, so is the whole write."""

    claim: Consumer


class AddToJournal(NamedTuple):
    action: str
    who: str
    why: str
    plan: Plan
    hosts: tuple[str, ...]


class ReleaseClaim(NamedTuple):
    """The attempt that owned it lasts only if it has an order."""


class TryAlternates(NamedTuple):
    """If none will do, the scheduler finds it pending."""


class AvoidHost(NamedTuple):
    """It failed a build, so the scheduler weighs it down for a while."""

    host: str


class ForgetDomain(NamedTuple):
    """The host has removed it, so its room is free before the next scan says so."""

    host: str


class RemoveInstance(NamedTuple):
    """With its claim."""


Actions = list[
    SaveInstance
    | SaveAttempt
    | SaveLink
    | RemoveLink
    | SetStatus
    | AddEvent
    | RecordClaim
    | GrantClaim
    | AddToJournal
    | ReleaseClaim
    | TryAlternates
    | AvoidHost
    | ForgetDomain
    | RemoveInstance
]


def abandon(attempts: list[Attempt]) -> Actions:
    return [SaveAttempt(replace(each, order="abandon")) for each in attempts if each.order == "run"]


def fail(attempts: list[Attempt], fault: Fault) -> Actions:
    return [SetStatus("ERROR", fault), *abandon(attempts), ReleaseClaim()]


def owner_of(attempts: list[Attempt]) -> Attempt | None:
    return next((each for each in attempts if each.owns_claim), None)
