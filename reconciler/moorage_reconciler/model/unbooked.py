"""What each host's domains use beyond their claims. `ledger/unbooked.py` says what is stored."""

from moorage_common.wire.domain import Domain
from moorage_reconciler.model.consumer import Rows
from moorage_reconciler.model.table import Index, Record, Table


class Unbooked(Record, frozen=True):
    """The ledger adds `rows` to its providers' `unbooked`, and counts again after each write."""

    root: str
    domains: dict[str, Domain]
    """As last known."""
    unreadable: frozenset[str] = frozenset()
    gone: dict[str, float] = {}
    """The domains that the agent has removed since its last scan began, and when it said so."""
    guests: dict[str, Rows] = {}
    """For each guest whose claim is not plainly what it takes here, what it takes besides."""
    blocked: Rows = ()
    """What no guest is charged for and none can be given, such as the rest of a held core."""
    rows: Rows = ()
    """The sum."""
    is_listed: bool = False
    """Whether `domains` is all that its agent can list. Until it is, the last count stands."""
    presumed: dict[str, Rows] = {}
    """Until then too: for each guest whose claim has changed, all that it may be using here."""


UNBOOKED = Table("unbooked", Unbooked, key=lambda each: each.root)
UNBOOKED_BY_GUEST = Index(UNBOOKED, lambda each: each.guests.keys())
UNBOOKED_BY_PROVIDER = Index(UNBOOKED, lambda each: {row.provider for row in each.rows})
