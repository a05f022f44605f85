"""Taking another Placement's books into the ledger in one write, and taking them out again."""

from collections.abc import Iterator

from msgspec.structs import replace

from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.plans import ensure_names
from moorage_reconciler.model.cloud_books import (
    Books,
    books_of,
    consumer_aspects,
    listing,
    missing_from,
    provider_aspects,
    unlike,
)
from moorage_reconciler.model.consumer import CONSUMERS
from moorage_reconciler.model.errors import Conflict, Invalid
from moorage_reconciler.model.names import CLASSES, TRAITS
from moorage_reconciler.model.provider import PROVIDERS, PROVIDERS_BY_NAME


def take_in(draft: Draft, books: Books) -> None:
    """Generations are kept and capacity is not checked. What is here already must be the same."""
    if clashes := list(_clashes(draft, books)):
        raise Conflict(f"nothing was imported: {listing(clashes)}", code="IMPORT_CLASH")
    ensure_names(draft, CLASSES, books.classes)
    ensure_names(draft, TRAITS, books.traits)
    for provider in books.providers.values():
        ensure_names(draft, CLASSES, provider.inventories)
        ensure_names(draft, TRAITS, provider.traits)
        if draft.get(PROVIDERS, provider.uuid) is None:
            draft.put(PROVIDERS, replace(provider, created_at=draft.now, updated_at=draft.now))
    for consumer in books.consumers.values():
        if not consumer.allocations:
            raise Invalid(f"consumer {consumer.uuid} holds nothing")
        if draft.get(CONSUMERS, consumer.uuid) is None:
            draft.put(CONSUMERS, CONSUMERS.from_store(replace(consumer, changed_at=draft.now)))


def take_out(draft: Draft, books: Books) -> None:
    """Remove what an import added, if nobody has touched any of it since."""
    if changed := list(missing_from(books_of(draft), "the ledger", books)):
        raise Conflict(f"the import cannot be taken back: {listing(changed)}")
    for uuid in books.consumers:
        draft.delete(CONSUMERS, uuid)
    for uuid in books.providers:
        draft.delete(PROVIDERS, uuid)
    in_use = {name for each in draft.all(PROVIDERS) for name in (*each.inventories, *each.traits)}
    for vocabulary, names in ((CLASSES, books.classes), (TRAITS, books.traits)):
        for name in set(names) - in_use:
            draft.delete(vocabulary.custom, name)


def _clashes(draft: Draft, books: Books) -> Iterator[str]:
    for provider in books.providers.values():
        namesake = draft.find_one(PROVIDERS_BY_NAME, provider.name)
        ours = draft.get(PROVIDERS, provider.uuid)
        if namesake and namesake.uuid != provider.uuid:
            yield (
                f"provider {provider.name} is {namesake.uuid} in the ledger "
                f"but {provider.uuid} in the source"
            )
        elif ours and (differing := unlike(provider_aspects(ours), provider_aspects(provider))):
            yield f"provider {provider.name} is in the ledger already, and differs in {differing}"
    for consumer in books.consumers.values():
        held = draft.get(CONSUMERS, consumer.uuid)
        if held and (differing := unlike(consumer_aspects(held), consumer_aspects(consumer))):
            yield f"consumer {consumer.uuid} is in the ledger already, and differs in {differing}"
