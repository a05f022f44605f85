"""Books as they cross `/v1`, and back."""

from msgspec.structs import astuple

from moorage_common.wire.cloud import Copied, CopiedConsumer, CopiedInventory, CopiedProvider, Copy
from moorage_reconciler.model.cloud_books import Books
from moorage_reconciler.model.consumer import Consumer, rows_of
from moorage_reconciler.model.provider import Inventory, Provider


def to_copy(books: Books) -> Copy:
    providers = (
        CopiedProvider(
            each.uuid,
            each.name,
            each.root,
            each.parent,
            each.generation,
            {name: CopiedInventory(*astuple(held)) for name, held in each.inventories.items()},
            tuple(sorted(each.traits)),
            each.aggregates,
        )
        for each in books.providers.values()
    )
    consumers = (
        CopiedConsumer(c.uuid, c.project, c.user, c.by_provider(), c.type, c.generation)
        for c in books.consumers.values()
    )
    return Copy(tuple(providers), tuple(consumers), books.classes, books.traits)


def from_copy(copy: Copy) -> Books:
    providers = {
        each.uuid: Provider(
            each.uuid,
            each.name,
            each.root,
            each.parent,
            each.generation,
            {name: Inventory(*astuple(held)) for name, held in each.inventories.items()},
            frozenset(each.traits),
            each.aggregates,
        )
        for each in copy.providers
    }
    consumers = {
        c.uuid: Consumer(c.uuid, c.project, c.user, rows_of(c.allocations), c.type, c.generation)
        for c in copy.consumers
    }
    return Books(providers, consumers, copy.classes, copy.traits)


def counted(books: Books) -> Copied:
    return Copied(
        providers=len(books.providers),
        consumers=len(books.consumers),
        allocations=sum(len(each.allocations) for each in books.consumers.values()),
        classes=len(books.classes),
        traits=len(books.traits),
        aggregates=len({name for each in books.providers.values() for name in each.aggregates}),
    )
