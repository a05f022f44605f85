"""The lease that makes one reconciler the active one on a database server.

Two rules make it safe, and neither compares two clocks. Taking over advances `epoch`, which every
commit checks under a lock, so a former holder can commit nothing. And a holder answers from memory
only within CERTAIN_SECONDS of sending a statement that found its epoch, while a taker lets that
long pass before it writes.

The rest only decides when to take over, and may be wrong. The holder counts `beat` up, and keeps a
lock in its session, which the server drops when the process dies.
"""

import contextlib
import functools
import socket
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable

from sqlalchemy import ColumnElement, Connection, Engine, Table, Update, update
from sqlalchemy.exc import SQLAlchemyError

from moorage_reconciler.store.base import Superseded
from moorage_reconciler.store.line import Line

BEAT_SECONDS = 0.5
CERTAIN_SECONDS = 0.25
TRUSTED_SECONDS = 5.0
"""A holder that has not heard the database for this long stops its work."""
TAKEOVER_SECONDS = 6.0
"""How long the beat must stand still while its holder is connected."""
UNSEEN_SECONDS = 2.0
"""And while no lock of the holder's has been seen: on Galera, or after the server restarted."""
_HANG_SECONDS = 1.5
_CLOCK_RATE_MARGIN = 1.05
_NOBODY = ""
_SUPERSEDED = "another reconciler holds the lease"


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # Counts a suspend, as CLOCK_MONOTONIC does not.


class Lease(ABC):
    def __init__(self, engine: Engine, row: Table, looks: Line) -> None:
        self.address = ""
        """Where this reconciler can be reached. It is published with each beat."""
        self.holder = ""
        """At the last look, the address of the other reconciler that held the lease, if any."""
        self._row = row
        self._engine = engine
        self._id = uuid.uuid4().hex
        self._is_ours = row.c.holder.startswith(self._id)
        self._looks = looks
        self._beats = Line(engine, lambda connection: self._lock(connection, self._id))
        self._epoch: int | None = None
        self._confirmed_at = -TRUSTED_SECONDS
        self._has_waited = False
        """Whether every earlier holder has stopped answering."""
        self._watched: tuple[int, str, int] = (0, _NOBODY, 0)
        self._still_since = (0, 0.0)
        """With the session that has watched it so."""
        self._seen_locked = (0, "")
        self._stopping = threading.Event()
        self._beating = threading.Thread(target=self._beat, name="lease", daemon=True)
        self._beating.start()

    @abstractmethod
    def _take(self, condition: ColumnElement[bool]) -> int | None:
        """Advance the epoch if the row meets the condition, and give the new one."""

    @abstractmethod
    def _hold(self, connection: Connection, epoch: int | None) -> bool:
        """Whether this is the epoch. If so, this transaction ends before it advances, or fails."""

    @abstractmethod
    def _lock(self, connection: Connection, id: str) -> None:
        """For as long as the session lasts."""

    @abstractmethod
    def _is_locked(self, line: Line, id: str) -> bool: ...

    @property
    def _signature(self) -> str:
        return f"{self._id} {socket.gethostname()} {self.address}"

    def is_held(self) -> bool:
        return self._confirmed_within(TRUSTED_SECONDS)

    def is_certain(self) -> bool:
        return self._confirmed_within(CERTAIN_SECONDS)

    def confirm(self) -> None:
        epoch, sent = self._epoch, _now()
        [(found, holder)] = self._looks.ask(f"SELECT epoch, holder FROM {self._row.name}")
        self._note(epoch, sent, found == epoch and holder.startswith(self._id))

    def look(self) -> bool:
        """Whether the lease may be taken."""
        sent = _now()
        [(epoch, holder, beat)] = self._looks.ask(
            f"SELECT epoch, holder, beat FROM {self._row.name}"
        )
        if has_moved := (epoch, holder, beat) != self._watched:
            self._watched = epoch, holder, beat
        id, *machine_and_address = holder.split(" ", 2)
        if id in (_NOBODY, self._id):
            self.holder = ""
            return True
        self.holder = "".join(machine_and_address[1:])
        # A holder of format 0001 signs with one word, locks nothing, and answers for longer.
        patience = self._patience_with(id) if machine_and_address else TAKEOVER_SECONDS
        # What has kept the database from us has kept it from the holder too.
        was_away = self._still_since[0] != self._looks.sessions or _now() - sent > _HANG_SECONDS
        if has_moved or was_away:
            self._still_since = (self._looks.sessions, _now())
        return _now() - self._still_since[1] >= min(patience, TAKEOVER_SECONDS)

    def take(self) -> bool:
        """If it is still as the last look found it."""
        epoch, holder, beat = self._watched
        self._beats.ask("SELECT 1")  # Our lock is there before anyone looks for it.
        self._has_waited = False
        if not self._advance((self._row.c.epoch == epoch) & (self._row.c.beat == beat)):
            return False
        self.holder = ""
        if holder != _NOBODY:
            time.sleep(CERTAIN_SECONDS * _CLOCK_RATE_MARGIN)
        self._has_waited = True
        return True

    def fence(self) -> None:
        """Advancing the epoch waits for any commit of ours that is still under way."""
        if not self._advance(self._is_ours):
            raise Superseded(_SUPERSEDED)

    def check(self, connection: Connection) -> None:
        self.check_by(functools.partial(self._hold, connection))

    def check_by(self, hold: Callable[[int | None], bool]) -> None:
        """`hold` is given our epoch, and does as `_hold` does."""
        epoch, sent = self._epoch, _now()
        self._note(epoch, sent, hold(epoch))

    def release(self) -> None:
        """For good. A standby can take over at once."""
        was_released = self._stopping.is_set()
        self._stopping.set()
        if self._has_waited and not was_released:
            with contextlib.suppress(SQLAlchemyError), self._engine.begin() as connection:
                connection.execute(update(self._row).where(self._is_ours).values(holder=_NOBODY))

    def close(self) -> None:
        self.release()
        self._beating.join()
        self._beats.close()
        self._looks.close()

    def _taking(self, condition: ColumnElement[bool]) -> Update:
        taken = {"epoch": self._row.c.epoch + 1, "holder": self._signature}
        return update(self._row).where(condition).values(taken)

    def _confirmed_within(self, seconds: float) -> bool:
        return _now() - self._confirmed_at < seconds and not self._stopping.is_set()

    def _note(self, epoch: int | None, sent: float, is_held: bool) -> None:
        """What a statement that was sent then has found."""
        if epoch == self._epoch:
            self._confirmed_at = max(sent, self._confirmed_at) if is_held else -TRUSTED_SECONDS
        if not is_held:
            raise Superseded(_SUPERSEDED)

    def _patience_with(self, id: str) -> float:
        is_locked = self._is_locked(self._looks, id)
        if is_locked:
            self._seen_locked = (self._looks.sessions, id)
            return TAKEOVER_SECONDS
        return 0.0 if self._seen_locked == (self._looks.sessions, id) else UNSEEN_SECONDS

    def _advance(self, condition: ColumnElement[bool]) -> bool:
        sent = _now()
        self._epoch = epoch = self._take(condition)
        self._confirmed_at = -TRUSTED_SECONDS if epoch is None else sent
        return epoch is not None

    def _beat(self) -> None:
        while not self._stopping.wait(BEAT_SECONDS):
            if (epoch := self._epoch) is not None:
                # While the database is away the trust runs out by itself, and the ledger says why.
                with contextlib.suppress(SQLAlchemyError, Superseded):
                    self._note(epoch, _now(), self._beats.run(self._beat_once))

    def _beat_once(self, connection: Connection) -> bool:
        beaten = {"beat": self._row.c.beat + 1, "holder": self._signature}
        beating = update(self._row).where(self._is_ours).values(beaten)
        return bool(connection.execute(beating).rowcount)
