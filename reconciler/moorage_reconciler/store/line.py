"""A connection that is kept for short statements, each its own transaction."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

T = TypeVar("T")


class Line:
    """A statement costs one round trip, and no freeze of this process can leave a lock behind."""

    def __init__(
        self, engine: Engine, prepare: Callable[[Connection], object] = lambda _: None
    ) -> None:
        self.sessions = 0
        """How often it has connected."""
        self._engine, self._prepare = engine, prepare
        self._connection: Connection | None = None
        self._turn = threading.Lock()

    def ask(self, statement: str, *values: object) -> Sequence[Any]:
        return self.run(lambda connection: self._fetch(connection, statement, values))

    def run(self, work: Callable[[Connection], T]) -> T:
        """`work` may run twice, since servers and proxies close connections that are idle."""
        with self._turn:
            if self._connection is not None:
                with contextlib.suppress(SQLAlchemyError):
                    return self._once(work)
            return self._once(work)

    def close(self) -> None:
        with self._turn:
            self._hang_up()

    def _fetch(self, connection: Connection, query: str, values: Sequence[object]) -> Sequence[Any]:
        """SQLAlchemy's own execution would double the cost, and a standby's reads wait for it."""
        try:
            cursor = connection.connection.cursor()
            cursor.execute(query, values)
            return cursor.fetchall()
        except connection.dialect.loaded_dbapi.Error as error:
            raise DBAPIError(query, None, error) from error

    def _once(self, work: Callable[[Connection], T]) -> T:
        try:
            if self._connection is None:
                self._connection = self._engine.connect()
                self._connection.execution_options(isolation_level="AUTOCOMMIT")
                self.sessions += 1
                self._prepare(self._connection)
            return work(self._connection)
        except SQLAlchemyError:
            self._hang_up()
            raise

    def _hang_up(self) -> None:
        if connection := self._connection:
            self._connection = None
            connection.invalidate()  # The pool must not keep its locks and settings.
            connection.close()
