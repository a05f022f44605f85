"""Writing allocations: the only place where capacity and strict groups are checked."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from moorage_common.exclusive import is_exclusive
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.groups import check_group
from moorage_reconciler.ledger.handover import Before, handed_over_in_use
from moorage_reconciler.ledger.withholding import follow_claims, has_already, taken_over
from moorage_reconciler.model.consumer import CONSUMERS, Allocation, Consumer
from moorage_reconciler.model.errors import Conflict
from moorage_reconciler.model.provider import PROVIDERS, Provider
from moorage_reconciler.model.unbooked import UNBOOKED, Unbooked
from moorage_reconciler.usage.compute import is_compute, is_memory


class ClaimRefused(Conflict):
    """One row of a claim cannot be granted."""

    def __init__(self, message: str, row: Allocation) -> None:
        super().__init__(message)
        self.row = row


class NoInventory(ClaimRefused):
    code = "NO_INVENTORY"


class BadAmount(ClaimRefused):
    """The amount breaks min_unit, max_unit or step_size."""

    code = "BAD_AMOUNT"


class OverCapacity(ClaimRefused):
    code = "OVER_CAPACITY"


class InUse(ClaimRefused):
    """The books have the room, but a domain on the host uses it."""

    code = "IN_USE"


def write_claims(
    draft: Draft, claims: Sequence[Consumer], *, observed: bool = False, advance: bool = True
) -> None:
    """Replace what these consumers hold, all together. A claim with no rows releases its consumer.

    The caller has checked the generations it cares about; those in `claims` are ignored. A provider
    that is over capacity accepts any write that does not add to its usage, so guests can leave.
    `observed` says that the claims record what already runs, which no limit can refuse.
    Without `advance` the providers keep their generations.
    """
    if not observed:
        draft.count_unbooked()
        if advance and len(claims) == 1 and _is_new_and_plainly_fits(draft, claim := claims[0]):
            named = {row.provider for row in claim.allocations}
            draft.set_consumer(claim.uuid, _next(draft, claim, None), named)
            check_group(draft, None, claim)
            draft.count_unbooked()
            return
    _write_any(draft, claims, observed, advance)


def _is_new_and_plainly_fits(draft: Draft, claim: Consumer) -> bool:
    """Most claims are such: of shared classes alone, and with room. `_write_any` grants them."""
    asked: dict[tuple[str, str], int] = {}
    for row in claim.allocations:
        name, provider = row.resource_class, draft.get(PROVIDERS, row.provider)
        if provider is None or name not in provider.inventories or is_exclusive(name):
            return False
        inventory, pair = provider.inventories[name], (row.provider, name)
        used = asked[pair] = asked.get(pair, provider.used.get(name, 0)) + row.amount
        if row.amount < 1 or used > inventory.capacity or not inventory.allows(row.amount):
            return False
    return bool(asked) and draft.get(CONSUMERS, claim.uuid) is None


def _write_any(draft: Draft, claims: Sequence[Consumer], observed: bool, advance: bool) -> None:
    before: dict[str, Provider] = {}
    unchecked: dict[tuple[str, str], int] = defaultdict(int)
    advanced: set[str] = set()
    for claim in claims:
        for row in claim.allocations:
            unchecked[row.provider, row.resource_class] += row.amount
            if row.provider not in before:
                before[row.provider] = _provider_of(draft, row)
    counts = {each.root: draft.get(UNBOOKED, each.root) for each in before.values()}
    replaced: dict[str, Consumer | None] = {}
    for claim in claims:
        old = draft.get(CONSUMERS, claim.uuid)
        replaced.setdefault(claim.uuid, old)
        # As in Placement, a write advances each provider it names, once; a release names them all.
        named = {row.provider for row in claim.allocations or (old.allocations if old else ())}
        if claim.allocations or old:
            advancing = named - advanced if advance else ()
            draft.set_consumer(claim.uuid, _next(draft, claim, old), advancing)
        advanced |= named
    sides = (*claims, *filter(None, replaced.values()))
    exclusive = any(is_exclusive(row.resource_class) for each in sides for row in each.allocations)
    for claim in claims:
        for row in claim.allocations:
            unchecked[row.provider, row.resource_class] -= row.amount
            later = unchecked[row.provider, row.resource_class]
            now = _provider_of(draft, row)
            is_held = observed or (exclusive and has_already(draft, claim.uuid, now, row))
            _check(row, before[row.provider], now, later, is_held)
        if claim.allocations and not observed:
            check_group(draft, replaced[claim.uuid], claim)
    if not observed:
        draft.count_unbooked()
    if exclusive:
        _guard_hardware(draft, () if observed else claims, Before(before, replaced, counts))


def release(draft: Draft, uuid: str) -> None:
    """As Placement's DELETE does it: freeing room makes nobody's view of a provider stale."""
    if (consumer := draft.get(CONSUMERS, uuid)) is not None:
        write_claims(draft, [replace(consumer, allocations=())], advance=False)


def _next(draft: Draft, claim: Consumer, old: Consumer | None) -> Consumer | None:
    if not claim.allocations:
        return None
    generation, moved_at = (old.generation + 1, old.moved_at) if old else (1, 0.0)
    if old and (homes := _homes(draft, old)) and _homes(draft, claim) - homes:
        moved_at = draft.now
    stamped = replace(claim, generation=generation, changed_at=draft.now, moved_at=moved_at)
    return CONSUMERS.from_store(stamped)


def _homes(draft: Draft, claim: Consumer) -> set[str]:
    rows = (row for row in claim.allocations if is_compute(row.resource_class))
    return {each.root for row in rows if (each := draft.get(PROVIDERS, row.provider))}


def _provider_of(draft: Draft, row: Allocation) -> Provider:
    provider = draft.get(PROVIDERS, row.provider)
    if provider is None:
        raise NoInventory(f"provider {row.provider} does not exist", row)
    return provider


def _check(row: Allocation, before: Provider, after: Provider, later: int, observed: bool) -> None:
    """`later` is what the rows after this one add, so the row that overflows gets the blame."""
    name = row.resource_class
    inventory = after.inventories.get(name)
    if inventory is None:
        raise NoInventory(f"{after.name} has no {name}", row)
    if row.amount < 1 or not (observed or inventory.allows(row.amount)):
        limits = f"{inventory.min_unit} to {inventory.max_unit} in steps of {inventory.step_size}"
        raise BadAmount(f"{after.name} gives {name} from {limits}, not {row.amount}", row)
    used = after.used[name] - later
    if not observed and used > inventory.capacity and used > before.used.get(name, 0):
        message = f"{after.name} would have {used} {name} in use, of {inventory.capacity}"
        raise OverCapacity(message, row)


def _guard_hardware(draft: Draft, asked: Sequence[Consumer], before: Before) -> None:
    """`asked` are the claims that can be refused."""
    for claim in asked:
        _check_not_in_use(draft, claim, before.providers)
    for why, row in taken_over(draft, before.consumers) if asked else ():
        raise InUse(why, row)
    for row in handed_over_in_use(draft, asked, before) if asked else ():
        what = f"the {row.resource_class} of {before.providers[row.provider].name}"
        raise InUse(f"{what} cannot pass to another guest while a domain may be using it", row)
    follow_claims(draft, before.consumers)


def _check_not_in_use(draft: Draft, claim: Consumer, before: Mapping[str, Provider]) -> None:
    """A guest's claim on what its own domain uses adds nothing to what is in use."""
    for row in claim.allocations:
        name, was, now = row.resource_class, before[row.provider], _provider_of(draft, row)
        if name not in was.unbooked or not is_exclusive(name):
            continue
        reported = draft.get(UNBOOKED, now.root)
        if reported and _may_be_its_own(reported, claim.uuid, name):
            continue
        own = max(0, was.unbooked[name] - now.unbooked.get(name, 0))
        if now.used[name] - was.used.get(name, 0) > own + max(0, was.free(name)):
            raise InUse(f"the {name} of {now.name} is in use by a domain with no claim on it", row)


def _may_be_its_own(reported: Unbooked, guest: str, name: str) -> bool:
    domain = reported.domains.get(guest)
    in_pages = domain is not None and domain.uncounted_hugepages and is_memory(name)
    return in_pages or guest in reported.unreadable
