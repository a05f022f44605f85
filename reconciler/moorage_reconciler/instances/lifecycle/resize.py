"""Another flavor on the same host. Claim and quota cover both sizes until the host has decided."""

from msgspec.structs import replace

from moorage_common.wire.builds import ResizeTask
from moorage_reconciler.instances.lifecycle import wishes
from moorage_reconciler.instances.lifecycle.actions import Actions, RecordClaim
from moorage_reconciler.instances.lifecycle.evidence import GuestEvidence
from moorage_reconciler.instances.orders import hardware_of
from moorage_reconciler.model.catalogue import Flavor
from moorage_reconciler.model.consumer import Rows, totals
from moorage_reconciler.model.instance import Attempt, Instance
from moorage_reconciler.model.wishes import ResizeWish, WishOutcome
from moorage_reconciler.scheduling.shape import shape_of, size_of
from moorage_reconciler.usage.compute import DISK_GB, is_compute
from moorage_reconciler.usage.packing import amounts_of, as_rows


def both(before: Rows, after: Rows) -> Rows:
    """It is never both at once, so what they have in common counts once."""
    return as_rows(amounts_of(before) | amounts_of(after))


def while_resizing(
    instance: Instance,
    wish: ResizeWish,
    attempts: list[Attempt],
    evidence: GuestEvidence,
    now: float,
) -> Actions:
    host = evidence.host(wish.host)
    if host is None or any(each.task for each in attempts):
        return []
    guest = hardware_of(resized(instance, wish.flavor, wish.after), wish.after, wish.ports, host)
    return wishes.order(attempts, ResizeTask(wish.id, wish.shutdown_timeout, guest), now)


def ended(
    instance: Instance,
    wish: ResizeWish,
    attempts: list[Attempt],
    evidence: GuestEvidence,
    outcome: WishOutcome,
) -> Actions:
    """The claim is renewed, so that heal goes by no scan from the middle of it."""
    claim = evidence.claim
    assert claim is not None
    besides = not_the_flavors(instance, wish.before, wish.after)
    rows = wish.before if outcome.error else (*wish.after, *besides)
    if set(claim.allocations) != set(both(wish.before, wish.after)):
        rows = claim.allocations  # A reshape or a client has rewritten it, so heal has to judge.
    instance = instance if outcome.error else resized(instance, wish.flavor, wish.after)
    instance = replace(instance, size=size_of(totals(rows)))
    if not outcome.error:
        attempts = [replace(each, ports=wish.ports) for each in attempts]
    return [
        *wishes.finish(instance, attempts, outcome),
        RecordClaim(replace(claim, allocations=rows)),
    ]


def resized(instance: Instance, flavor: Flavor, rows: Rows) -> Instance:
    assert instance.request is not None
    request = replace(instance.request, flavor=flavor)
    return replace(instance, request=request, size=size_of(totals(rows)))


def not_the_flavors(instance: Instance, before: Rows, after: Rows = ()) -> Rows:
    """Bandwidth that another service added, or a device that an operator attached."""
    assert instance.request is not None
    known = {DISK_GB, *shape_of(instance.request, built=True).each, *totals(after)}
    rest = (row for row in before if row.resource_class not in known)
    return tuple(row for row in rest if not is_compute(row.resource_class))
