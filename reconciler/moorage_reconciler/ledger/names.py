"""Creating, renaming and deleting custom traits and resource classes."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.model.consumer import CONSUMERS, CONSUMERS_BY_PROVIDER, Consumer
from moorage_reconciler.model.errors import Conflict, Invalid, NotFound
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.names import CLASSES, CUSTOM_PREFIX, TRAITS, CustomName, Vocabulary
from moorage_reconciler.model.provider import PROVIDERS

_CUSTOM_NAME = re.compile(f"{CUSTOM_PREFIX}[A-Z0-9_]{{1,{255 - len(CUSTOM_PREFIX)}}}")


class UnknownName(NotFound):
    """No trait or resource class has this name."""


def require_names(fleet: FleetView, vocabulary: Vocabulary, names: Iterable[str]) -> None:
    for name in names:
        if not vocabulary.has(fleet, name):
            noun = "trait(s):" if vocabulary is TRAITS else vocabulary.noun
            raise UnknownName(f"No such {noun} {name}.")


def create_name(draft: Draft, vocabulary: Vocabulary, name: str) -> bool:
    """False if it exists already."""
    _check_spelling(vocabulary, name)
    if vocabulary.has(draft, name):
        return False
    draft.put(vocabulary.custom, CustomName(name, draft.now))
    return True


def delete_trait(draft: Draft, name: str) -> None:
    _custom(draft, TRAITS, name, f"Cannot delete standard trait {name}.")
    if any(name in provider.traits for provider in draft.all(PROVIDERS)):
        raise Conflict(f"The trait {name} is in use by a resource provider.")
    draft.delete(TRAITS.custom, name)


def delete_class(draft: Draft, name: str) -> None:
    _custom(draft, CLASSES, name, f"Cannot delete standard resource class {name}.")
    if any(name in provider.inventories for provider in draft.all(PROVIDERS)):
        raise Conflict(f"Cannot delete resource class {name}. Class is in use in inventory.")
    draft.delete(CLASSES.custom, name)


def rename_class(draft: Draft, old: str, new: str) -> None:
    """Inventories and allocations follow. Nobody gains or loses anything, so it is not a claim."""
    record = _custom(draft, CLASSES, old, f"Cannot update standard resource class {old}")
    _check_spelling(CLASSES, new)
    if new == old:
        return
    if CLASSES.has(draft, new):
        raise Conflict(f"Resource class already exists: {new}")
    draft.delete(CLASSES.custom, old)
    draft.put(CLASSES.custom, replace(record, name=new))
    holders: dict[str, Consumer] = {}
    for provider in [each for each in draft.all(PROVIDERS) if old in each.inventories]:
        renamed = {new if name == old else name: it for name, it in provider.inventories.items()}
        draft.put(PROVIDERS, replace(provider, inventories=renamed))
        if old in provider.used:
            holders |= {it.uuid: it for it in draft.find(CONSUMERS_BY_PROVIDER, provider.uuid)}
    for consumer in holders.values():
        rows = tuple(
            replace(row, resource_class=new) if row.resource_class == old else row
            for row in consumer.allocations
        )
        draft.put(CONSUMERS, replace(consumer, allocations=rows))


def _custom(draft: Draft, vocabulary: Vocabulary, name: str, if_standard: str) -> CustomName:
    require_names(draft, vocabulary, [name])
    record = draft.get(vocabulary.custom, name)
    if record is None:
        raise Invalid(if_standard)
    return record


def _check_spelling(vocabulary: Vocabulary, name: str) -> None:
    if not _CUSTOM_NAME.fullmatch(name):
        raise Invalid(
            f"The {vocabulary.noun} is invalid. A valid {vocabulary.noun} must be no longer than "
            f'255 characters, start with the prefix "{CUSTOM_PREFIX}" and use following '
            'characters: "A"-"Z", "0"-"9" and "_"'
        )
