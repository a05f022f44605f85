"""Replacing inventories and the allocations on them in one step."""

from collections.abc import Mapping, Sequence

from moorage_reconciler.ledger.claims import write_claims
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.names import require_names
from moorage_reconciler.ledger.providers import require_provider, set_inventories
from moorage_reconciler.model.consumer import Consumer
from moorage_reconciler.model.names import CLASSES
from moorage_reconciler.model.provider import Inventory


def reshape(
    draft: Draft, inventories: Mapping[str, Mapping[str, Inventory]], claims: Sequence[Consumer]
) -> None:
    """The new inventories come, the allocations move, and then the old inventories go.

    Each stage advances the generations of the providers that it touches, as in Placement.
    """
    for uuid, wanted in inventories.items():
        if wanted:
            provider = require_provider(draft, uuid)
            set_inventories(draft, provider, {**provider.inventories, **wanted})
    require_names(draft, CLASSES, (row.resource_class for it in claims for row in it.allocations))
    write_claims(draft, claims)
    for uuid, wanted in inventories.items():
        set_inventories(draft, require_provider(draft, uuid), wanted)
