"""The ways of writing allocations: reading claims, and wording their refusal."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from moorage_reconciler.api.placement import faults, schemas, usual_claim, versions
from moorage_reconciler.api.placement.exchange import HttpRequest
from moorage_reconciler.api.placement.faults import HttpFault
from moorage_reconciler.api.placement.inventories import inventories_of
from moorage_reconciler.api.placement.routing import delete, post, put, worded
from moorage_reconciler.api.placement.schemas import GENERATION
from moorage_reconciler.api.placement.validation import Document
from moorage_reconciler.ledger.claims import (
    BadAmount,
    ClaimRefused,
    InUse,
    OverCapacity,
    release,
    write_claims,
)
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.held_room import hand_over
from moorage_reconciler.ledger.names import UnknownName, require_names
from moorage_reconciler.ledger.providers import (
    InventoryInUse,
    UnknownProvider,
    require_provider,
    reshape,
)
from moorage_reconciler.model.consumer import (
    CONSUMERS,
    Allocation,
    Consumer,
    canonical_uuid,
    plain_uuid,
)
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.names import CLASSES
from moorage_reconciler.model.provider import PROVIDERS


@put("/allocations/{uuid}", "allocations:update")
async def replace_one(request: HttpRequest, given_uuid: str) -> None:
    uuid = canonical_uuid(given_uuid)
    if uuid is None:
        raise HttpFault(400, f"Malformed consumer_uuid: {given_uuid}")
    if usual := usual_claim.read(request.body, request.version):
        decide = partial(_write_usual, uuid, usual)
    else:
        decide = partial(_write, {uuid: request.json(schemas.claim(request.version))}, request)
    try:
        await request.ledger.write(decide)
    except UnknownName as error:
        raise HttpFault(400, f"Unable to allocate inventory for consumer {uuid}: {error}") from None


@post("/allocations", "allocations:manage", versions.POST_ALLOCATIONS)
@worded(UnknownName, 400, "Unable to allocate inventory {error}")
async def replace_many(request: HttpRequest) -> None:
    bodies = request.json(schemas.claims(request.version))
    await request.ledger.write(partial(_write, bodies, request))


@delete("/allocations/{uuid}", "allocations:delete")
def remove(draft: Draft, uuid: str) -> None:
    if draft.get(CONSUMERS, plain_uuid(uuid)) is None:
        raise HttpFault(404, f"No allocations for consumer '{uuid}'")
    release(draft, plain_uuid(uuid))


@post("/reshaper", "reshaper:reshape", versions.RESHAPER, roles=("service",))
@worded(UnknownName, 400, "malformed reshaper data: {error}")
@worded(InventoryInUse, 409, "update conflict: {error}", faults.INVENTORY_IN_USE)
async def reshaper(request: HttpRequest) -> None:
    body = request.json(schemas.reshape(request.version))

    def decide(draft: Draft) -> None:
        wanted = _by_plain_uuid(body["inventories"], "resource provider")
        for uuid, each in wanted.items():
            _check_provider_generation(draft, uuid, each[GENERATION])
        claims = _claims_of(draft, body["allocations"], request)
        shapes = {uuid: inventories_of(draft, it["inventories"]) for uuid, it in wanted.items()}
        _wording_refusals(draft, claims, lambda draft, claims: reshape(draft, shapes, claims))

    await request.ledger.write(decide)


def _write(bodies: Mapping[str, Document], request: HttpRequest, draft: Draft) -> None:
    _grant(draft, _claims_of(draft, bodies, request))


def _write_usual(uuid: str, body: usual_claim.UsualClaim, draft: Draft) -> None:
    _check_generation(old := draft.get(CONSUMERS, uuid), body.consumer_generation)
    for provider in body.allocations:
        _check_exists(draft, provider)
    kind = body.consumer_type or (old.type if old else None)
    _grant(draft, [Consumer(uuid, body.project_id, body.user_id, body.rows(), kind)])


def _grant(draft: Draft, claims: Sequence[Consumer]) -> None:
    for claim in claims:
        require_names(draft, CLASSES, [row.resource_class for row in claim.allocations])
    hand_over(draft, claims)
    _wording_refusals(draft, claims, write_claims)


def _claims_of(
    fleet: FleetView, bodies: Mapping[str, Document], request: HttpRequest
) -> list[Consumer]:
    """The claims in valid bodies by consumer, once their generations and providers are checked."""
    bodies = _by_plain_uuid(bodies, "consumer")
    if request.version >= versions.CONSUMER_GENERATIONS:
        for uuid, body in bodies.items():
            _check_generation(fleet.get(CONSUMERS, uuid), body["consumer_generation"])
    nobody = request.settings.missing_owner
    return [_claim_of(fleet, uuid, body, nobody) for uuid, body in bodies.items()]


def _by_plain_uuid(typed: Mapping[str, Document], noun: str) -> dict[str, Document]:
    plain = {plain_uuid(uuid): body for uuid, body in typed.items()}
    if len(plain) < len(typed):
        raise HttpFault(400, f"One {noun} is named twice, in two spellings of its UUID.")
    return plain


def _wording_refusals(
    draft: Draft, claims: Sequence[Consumer], write: Callable[[Draft, Sequence[Consumer]], object]
) -> None:
    # To Placement a release asks for nothing of each class that the consumer held.
    asking = [it if it.allocations else draft.get(CONSUMERS, it.uuid) or it for it in claims]
    try:
        write(draft, claims)
    except ClaimRefused as error:
        raise _refusal(draft, asking, error) from None


def _refusal(fleet: FleetView, claims: Sequence[Consumer], error: ClaimRefused) -> HttpFault:
    """Placement first complains of the providers that have none of the classes asked for."""
    rows = [row for claim in claims for row in claim.allocations]
    classes = {row.resource_class for row in rows}
    named = (require_provider(fleet, uuid) for uuid in dict.fromkeys(row.provider for row in rows))
    bare = [each.uuid for each in named if classes.isdisjoint(each.inventories)]
    subject = f"'{error.row.resource_class}' on resource provider '{error.row.provider}'"
    unable = f"Unable to create allocation for {subject}. The requested amount would"
    if bare:
        listed = ", ".join(name for name in CLASSES.names(fleet) if name in classes)
        reason = f"Inventory for '{listed}' on resource provider '{', '.join(bare)}' invalid."
    elif isinstance(error, OverCapacity):
        reason = f"{unable} exceed the capacity."
    elif isinstance(error, InUse):
        reason = f"{unable} exceed the capacity: {error}."
    elif isinstance(error, BadAmount):
        reason = f"{unable} violate inventory constraints."
    else:
        reason = f"Inventory for {subject} invalid."
    return HttpFault(409, f"Unable to allocate inventory: {reason}")


def _check_provider_generation(draft: Draft, uuid: str, given: int) -> None:
    if (provider := draft.get(PROVIDERS, uuid)) is None:
        detail = f"Resource provider {uuid} in inventories not found: {UnknownProvider(uuid)}"
        raise HttpFault(400, detail, faults.PROVIDER_NOT_FOUND)
    if given != provider.generation:
        conflict = f"resource provider generation conflict for provider {uuid}"
        detail = f"{conflict}: actual: {provider.generation}, given: {given}"
        raise HttpFault(409, detail, faults.CONCURRENT_UPDATE)


def _check_generation(consumer: Consumer | None, given: int | None) -> None:
    if given != (consumer and consumer.generation):
        expected = consumer.generation if consumer else "null"
        detail = f"consumer generation conflict - expected {expected} but got {given}"
        raise HttpFault(409, detail, faults.CONCURRENT_UPDATE)


def _check_exists(fleet: FleetView, provider: str) -> None:
    if fleet.get(PROVIDERS, provider) is None:
        raise HttpFault(400, f"Allocation for resource provider '{provider}' that does not exist.")


def _claim_of(fleet: FleetView, uuid: str, body: Document, nobody: tuple[str, str]) -> Consumer:
    kind = body.get("consumer_type")
    if kind is None and (old := fleet.get(CONSUMERS, uuid)):
        kind = old.type
    owner = body.get("project_id", nobody[0]), body.get("user_id", nobody[1])
    return Consumer(uuid, *owner, _rows_of(fleet, body["allocations"]), kind)


def _rows_of(fleet: FleetView, held: Document | Sequence[Document]) -> tuple[Allocation, ...]:
    if not isinstance(held, dict):
        held = {each["resource_provider"]["uuid"]: each for each in held}
    rows = []
    for provider, entry in _by_plain_uuid(held, "resource provider").items():
        _check_exists(fleet, provider)
        for resource_class, amount in entry["resources"].items():
            rows.append(Allocation(provider, resource_class, int(amount)))
    return tuple(rows)
