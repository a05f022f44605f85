"""Restarting a dead host's guests elsewhere: the proof that it is off, and each guest's part."""

from moorage_reconciler.model.table import Record


class Fencing(Record, frozen=True):
    """Proof that a host is off, and with it the order to evacuate it."""

    id: str
    at: float
    who: str
    agent: str | None = None
    """None is an operator's word."""
    guests: tuple[str, ...] = ()
    """Those that the host had."""
    restored: bool = False
    """It comes from a backup, so the host may be back."""

    @property
    def proof(self) -> str:
        return f"{self.agent} found it off" if self.agent else f"{self.who} said that it is off"


class GuestEvacuation(Record, frozen=True):
    """It interrupts the instance's wish, which goes on if the guest stays."""

    id: str
    """That of the fencing, and in the end of the outcome."""
    asked_at: float
    host: str
    who: str
    run: bool
    to: str | None = None
    """None between two tries."""
    attempt: str = ""
    """The one there. Its ID is also that of the `MIGRATION` consumer."""
    is_taking_over: bool = False
    """From then on only the destination can tell whose the guest is."""
    failures: dict[str, str] = {}
    """What went wrong, by destination."""
