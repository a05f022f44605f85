"""What the ledger needs of a database."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from moorage_common.errors import MoorageError


class StoreError(MoorageError):
    """The database failed. After a commit that raises this, its outcome is unknown."""


class Superseded(StoreError):
    """Another reconciler has become the active one."""


class LogRow(NamedTuple):
    log: str
    subjects: Sequence[str]
    body: str


@dataclass
class Batch:
    """One transaction."""

    records: dict[tuple[str, str], str | None] = field(default_factory=dict)
    """JSON by table name and key. None deletes."""
    appended: list[LogRow] = field(default_factory=list)
    trimmed: dict[str, int] = field(default_factory=dict)
    """For a log, how many of its newest entries to keep. A batch drops only some of the others."""

    def __bool__(self) -> bool:
        return bool(self.records or self.appended or self.trimmed)


class RecordReader(Protocol):
    def load(self, table: str) -> Iterator[str]: ...


class Store(RecordReader, Protocol):
    """Every call but `leads` blocks. Only that and `read_log` may run beside another."""

    largest_record: int
    """In bytes of JSON. A larger one would fail its whole batch."""

    def leads(self) -> bool:
        """Whether this reconciler is the active one, as far as it has lately heard."""

    def fence(self) -> None:
        """Make sure that no earlier commit of ours can still take effect, and lead again."""

    def commit(self, batch: Batch) -> None:
        """Return only once all of it is durable."""

    def read_log(
        self, log: str, subjects: Sequence[str], limit: int | None, before: int | None
    ) -> list[tuple[int, str]]:
        """Numbers and bodies of the entries that have all these subjects, newest first."""


class Position(NamedTuple):
    """A place in the log of commits."""

    offset: int
    writer: int
    """Random, so that no place in another history is equal."""


class Commits(NamedTuple):
    records: Mapping[tuple[str, str], str | None]
    """As in a batch: the last body that each was given."""
    end: Position
    is_all: bool
    """Whether the log ended there."""


class StoredState(RecordReader, Protocol):
    @property
    def position(self) -> Position: ...

    def bodies(self, table: str, keys: Collection[str]) -> Iterator[str]:
        """Of those that exist."""

    def totals(self) -> Mapping[str, int]:
        """How many records each table has, unless it has none."""


class SharedStore(Store, ABC):
    """A store that standbys follow. All but `commit` and `fence` may run beside other calls."""

    attempted: Position | None = None
    """Where the last commit took the log, if it took effect."""
    least_logged = 0
    """How many characters the log keeps however old they are, for the sake of images."""

    @property
    @abstractmethod
    def head(self) -> Position:
        """For the leader: where the log ends, after a commit that succeeded or a fence."""

    @abstractmethod
    def is_certain(self) -> bool:
        """Whether no other reconciler can have written by now. It does not block."""

    @abstractmethod
    def confirm(self) -> None:
        """Raise Superseded if another reconciler may have written before this call."""

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[StoredState]:
        """One state of all records."""

    @abstractmethod
    def commits_after(self, position: Position) -> Commits | None:
        """Some whole commits. None if the log no longer goes on from there."""
