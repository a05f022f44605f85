"""Idempotency keys: a request that comes again with the same key is not carried out again."""

import hashlib

import msgspec

from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.model.errors import Conflict
from moorage_reconciler.model.fleet import FleetView, Steps
from moorage_reconciler.model.instance import INSTANCES, RECEIPTS, Instance, Receipt
from moorage_reconciler.model.steps import those_of

_KEPT_SECONDS = 86400.0


def digest_of(request: object) -> str:
    return hashlib.sha256(msgspec.json.encode(request)).hexdigest()


def replayed(fleet: FleetView, project: str, key: str | None, digest: str) -> Instance | None:
    """The instance that the key was used for, if it has been."""
    if (receipt := fleet.get(RECEIPTS, f"{project}/{key}") if key else None) is None:
        return None
    if receipt.digest != digest:
        message = "this Idempotency-Key was used for a different request"
        raise Conflict(message, code="IDEMPOTENCY_KEY_REUSED")
    instance = fleet.get(INSTANCES, receipt.instance)
    if instance is None or instance.project != project:
        fate = "given to another project" if instance else "deleted"
        message = f"this Idempotency-Key made instance {receipt.instance}, which has been {fate}"
        raise Conflict(message, code="IDEMPOTENCY_KEY_REUSED")
    return instance


def keep(
    draft: Draft, project: str, key: str | None, digest: str, id: str, *, for_a_day: bool = False
) -> None:
    """For as long as the instance exists, or only `for_a_day`."""
    if key:
        draft.put(RECEIPTS, Receipt(f"{project}/{key}", digest, id, draft.now, for_a_day))


def spent(fleet: FleetView, now: float) -> Steps[list[str]]:
    def is_spent(receipt: Receipt) -> bool:
        is_old = receipt.at < now - _KEPT_SECONDS
        return is_old and (receipt.for_a_day or not fleet.get(INSTANCES, receipt.instance))

    return [each.key for each in (yield from those_of(list(fleet.all(RECEIPTS)), is_spent))]
