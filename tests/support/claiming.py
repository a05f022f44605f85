"""Claiming until refusal, one candidate at a time."""

from msgspec.structs import replace

from moorage_reconciler.model.fleet import finish
from moorage_reconciler.model.provider import PROVIDERS
from moorage_reconciler.search.candidates import search


def claim_until_refused(fleet, query):
    """Take the search's first candidate for as long as there is one. It fills the fleet."""
    claims = 0
    while found := next(iter(finish(search(fleet, replace(query, limit=1)))), None):
        for uuid, amounts in found.allocations.items():
            was = fleet.get(PROVIDERS, uuid)
            used = {name: was.used.get(name, 0) + amount for name, amount in amounts.items()}
            fleet.apply({PROVIDERS: {uuid: replace(was, used=was.used | used)}})
        claims += 1
    return claims
