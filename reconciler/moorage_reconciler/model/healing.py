"""What healing keeps between runs."""

from typing import Any, Literal

from moorage_reconciler.model.table import Index, Record, Table


class Hold(Record, frozen=True):
    """An undo restored this consumer, so no run repairs it until an operator lifts the hold."""

    consumer: str
    run: str
    """The heal run that was undone."""
    who: str
    at: float
    guest_name: str | None = None
    """For a guest that nothing else names, as one that is gone or is a cloud's."""


class LastList(Record, frozen=True):
    """What a restart must not forget of a host's lists of domains."""

    root: str
    interval: float = 0.0
    """Seconds between its scans."""
    libvirt: str | None = None
    boot_id: str | None = None
    """Of the last complete list, like `libvirt`."""
    persistent: tuple[str, ...] = ()
    """Its persistent domains, sorted, if it has several."""


DoubtCause = Literal["vanished", "libvirt"]


class Doubt(Record, frozen=True):
    """What this host lists is no proof against this guest."""

    guest: str
    root: str
    cause: DoubtCause
    libvirt: str | None
    """The one that the host reported before."""
    seen_after: float
    """A time after which that one last listed its domains, or 0."""
    was_off: bool = False
    """Whether the guest was shut off then."""

    @property
    def key(self) -> str:
        return f"{self.guest}/{self.root}"


class FormerOwner(Record, frozen=True):
    """Of a claim that a heal or a retirement released, or that was given to a project."""

    consumer: str
    project: str
    user: str
    at: float


class AdoptionRule(Record, frozen=True):
    id: str
    position: int
    project: str
    name: str
    host: str
    """A shell pattern in lower case, like `name`."""
    source: str
    """The project whose guests it takes."""
    who: str
    at: float


class Acceptance(Record, frozen=True):
    """Until its end, heal neither repairs nor counts the finding that has this ID."""

    id: str
    kind: str
    consumer: str | None
    guest: str | None
    hosts: dict[str, str]
    evidence: str
    reason: str
    who: str
    at: float
    until: float


HOLDS = Table("hold", Hold, key=lambda hold: hold.consumer)
LAST_LISTS = Table("last_list", LastList, key=lambda last: last.root)
DOUBTS = Table("doubt", Doubt, key=lambda doubt: doubt.key)
DOUBTS_BY_GUEST = Index(DOUBTS, lambda doubt: (doubt.guest,))
DOUBTS_BY_ROOT = Index(DOUBTS, lambda doubt: (doubt.root,))
FORMER_OWNERS = Table("former_owner", FormerOwner, key=lambda owner: owner.consumer)
ADOPTION_RULES = Table("adoption_rule", AdoptionRule, key=lambda rule: rule.id)
ACCEPTANCES = Table("acceptance", Acceptance, key=lambda acceptance: acceptance.id)

HEAL_TABLES: tuple[Table[Any], ...] = (
    HOLDS,
    LAST_LISTS,
    DOUBTS,
    FORMER_OWNERS,
    ADOPTION_RULES,
    ACCEPTANCES,
)
