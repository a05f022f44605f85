"""The log of commits, which standbys follow.

It is a stream of lines, one for each commit, cut into rows. A row's position is the length of the
stream up to its end. A follower reads on from the last row that it has applied, and must find that
row unchanged. So one rule notices a trim, a restore, a migration and a database that went back.
"""

import secrets
import time
from collections import deque
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection, delete, func, insert, select

from moorage_reconciler.store.base import Commits, Position
from moorage_reconciler.store.line import Line
from moorage_reconciler.store.records import Changed
from moorage_reconciler.store.schema import Tables, tables_of

KEPT_CHARACTERS = 256 << 20
KEPT_SECONDS = 900.0
"""Long enough for a standby to load the largest fleet."""
LONGEST_ROW = 256 << 10
"""In characters. It fits the smallest max_allowed_packet that is accepted."""
_MARK_SECONDS = 60.0

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(list[tuple[str, str, str | None]]).decode


class Entry(NamedTuple):
    """What one commit does to the log."""

    rows: list[tuple[int, int, str]]
    """The position, the writer and the body of each."""
    expired: int | None
    """The rows before this position go."""
    end: Position


def _new_writer() -> int:
    return secrets.randbits(63)


def restart(connection: Connection) -> None:
    """The records were written without the log, so every follower must load them again."""
    table = tables_of(connection).commit_log
    connection.execute(delete(table))
    connection.execute(insert(table).values(position=0, writer=_new_writer(), body=""))


def head_of(connection: Connection) -> Position:
    log = tables_of(connection).commit_log.c
    newest = select(log.position, log.writer).order_by(log.position.desc()).limit(1)
    return Position(*connection.execute(newest).one())


def tail_of(connection: Connection) -> int:
    return connection.scalar(select(func.min(tables_of(connection).commit_log.c.position))) or 0


class Writer:
    """Only the holder of the lease appends, so it counts positions in memory."""

    def __init__(self, head: Position, tail: int) -> None:
        self.head = head
        self._tail = self._aged = tail
        self._id = _new_writer()
        self._marks = deque([(time.monotonic(), head.offset)])
        """Where the head stood at some past times."""

    def entry_for(self, changed: Changed, least_kept: int = 0) -> Entry:
        """The last `least_kept` characters do not go for their age."""
        if not changed:
            return Entry([], None, self.head)
        line = _encode([(*key, body) for key, body in changed.items()]).decode() + "\n"
        rows, offset = [], self.head.offset
        for start in range(0, len(line), LONGEST_ROW):
            body = line[start : start + LONGEST_ROW]
            offset += len(body)
            rows.append((offset, self._id, body))
        expired = self._trim(LONGEST_ROW + 2 * len(line), least_kept)
        return Entry(rows, expired, Position(offset, self._id))

    def _trim(self, most: int, least_kept: int) -> int | None:
        """Seldom, and never much at once, since every claim waits for it."""
        now, marks = time.monotonic(), self._marks
        if now - marks[-1][0] > _MARK_SECONDS:
            marks.append((now, self.head.offset))
            while now - marks[0][0] > KEPT_SECONDS:
                self._aged = min(marks.popleft()[1], self.head.offset - least_kept)
        excess = self.head.offset - KEPT_CHARACTERS
        if self._aged <= self._tail and excess < self._tail + LONGEST_ROW:
            return None
        self._tail = min(max(self._aged, excess), self._tail + most)
        return self._tail


class Reader:
    def __init__(self, line: Line, tables: Tables) -> None:
        self._line = line
        self._query = (
            "SELECT position, writer, CASE WHEN position = %s THEN '' ELSE body END "
            f"FROM {tables.commit_log.name} WHERE position BETWEEN %s AND %s ORDER BY position"
        )

    def after(self, position: Position) -> Commits | None:
        parts: list[str] = []
        while True:
            start, bound = position.offset, position.offset + 2 * LONGEST_ROW
            rows = self._line.ask(self._query, start, start, bound)
            if not rows or Position(*rows[0][:2]) != position:
                return None
            for offset, writer, body in rows[1:]:
                if offset != position.offset + len(body):
                    return None
                position = Position(offset, writer)
                parts.append(body)
            is_all = position.offset + LONGEST_ROW <= bound
            if is_all or parts[-1].endswith("\n"):
                lines = "".join(parts).split("\n")[:-1]
                changed = {(kind, key): body for e in lines for kind, key, body in _decode(e)}
                return Commits(changed, position, is_all)
