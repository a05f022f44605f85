"""The durable record of each attempt. It is always written before the thing that it describes."""

import abc
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, Literal, TypeVar

import msgspec
import structlog

from moorage_agent.gaps import sentences
from moorage_agent.launch.files import FileId
from moorage_agent.stored import Versioned, read_stored
from moorage_common.errors import MoorageError
from moorage_common.files import sync_directory, write_durably
from moorage_common.wire.base import Uuid, Wire
from moorage_common.wire.builds import Failure, Progress, Step

log = structlog.get_logger()

FORMAT = 1
_ENDED_KEPT_SECONDS = 30 * 86400

R = TypeVar("R", bound=Versioned)
Phase = Literal["building", "ready", "active", "cleaning", "cleaned"]


class NumaCell(Wire, frozen=True):
    """One provider's share of the guest's memory, with the vCPUs that are beside it."""

    node: int | None
    size_kib: int
    page_kib: int | None
    vcpus: tuple[int, ...] = ()


class Hostdev(Wire, frozen=True):
    address: str
    companions: tuple[str, ...] = ()
    """The card's other functions in its IOMMU group."""
    network: int | None = None
    """The position of the SR-IOV network that this VF serves."""


class Vgpu(Wire, frozen=True):
    """A vGPU: an mdev, or with no `uuid` a VF that is itself given a type."""

    parent: str
    type: str
    uuid: str | None
    ours: bool
    """Made for this attempt, and so removed with it."""


class Claim(Wire, frozen=True):
    pinning: tuple[tuple[int, ...], ...]
    """For each vCPU, the host CPUs that it runs on."""
    cells: tuple[NumaCell, ...]
    devices: tuple[Hostdev, ...] = ()
    slices: tuple[Vgpu, ...] = ()
    mmio_window: int = 0
    """The bytes of address space that its devices need under UEFI, if that is more than usual."""


class AttemptRecord(Versioned, frozen=True):
    instance: Uuid
    attempt: Uuid
    directory: str
    phase: Phase = "building"
    step: Step | None = None
    claim: Claim | None = None
    may_have_domain: bool = False
    failure: Failure | None = None
    warnings: tuple[str, ...] = ()
    disk: FileId | None = None
    """Which file its disk is, once that is known."""
    kept: dict[str, str] = {}
    """Why a file or a vGPU was not removed with it. That is final: it is someone else's now."""
    next_claim: Claim | None = None
    """What a resize that is under way will give it. Until that ends, it holds both."""
    move: Uuid | None = None
    """The move that it takes part in. Until that has ended here, the guest may run elsewhere."""
    taken_from: Uuid | None = None
    """The attempt on a dead host whose disk it has a link to."""
    adopted: bool = False
    """It is only a move of a guest that Moorage did not build, and has no files."""
    autostart: bool = False
    """That guest had libvirt's autostart before the move."""

    @property
    def functions(self) -> dict[int, str]:
        """The VF of each network that has one."""
        devices = self.claim.devices if self.claim else ()
        return {each.network: each.address for each in devices if each.network is not None}

    def progress(self) -> Progress:
        state = "building" if self.phase == "cleaning" else self.phase
        kept = sentences(f"{name} stays: {why}" for name, why in sorted(self.kept.items()))
        return Progress(
            self.instance,
            self.attempt,
            state,
            self.step,
            self.failure,
            self.warnings,
            kept,
            functions=self.functions,
        )


class RecordFolder(abc.ABC, Generic[R]):
    """One file for each record. That of one that has ended stays a while, to stop a late order."""

    kind: type[R]

    def __init__(self, directory: Path, changed: Callable[[], None]) -> None:
        self.directory = directory
        self.changed = changed
        self._lock = threading.Lock()
        self._records: dict[str, R] = {}
        for path in directory.glob(".*.json.*"):  # Left by a kill in mid-write.
            path.unlink()
        for path in directory.glob("*.json"):
            try:
                record = read_stored(path, self.kind, FORMAT)
                if not self._belongs(record, path.stem):
                    raise ValueError("it describes something else")
                self._records[path.stem] = record
            except (OSError, ValueError, msgspec.DecodeError) as error:
                log.warning("a corrupt record is ignored", path=str(path), error=str(error))

    def get(self, key: str) -> R | None:
        return self._records.get(key)

    def all(self) -> list[R]:
        with self._lock:
            return list(self._records.values())

    def put(self, record: R) -> R:
        key = self._key(record)
        write_durably(self._path(key), msgspec.json.encode(record) + b"\n")
        with self._lock:
            self._records[key] = record
        self.changed()
        return record

    def forget_old(self) -> None:
        oldest = time.time() - _ENDED_KEPT_SECONDS
        for key in map(self._key, filter(self._has_ended, self.all())):
            if self._path(key).stat().st_mtime < oldest:
                self._path(key).unlink()
                with self._lock:
                    del self._records[key]

    def _path(self, key: str) -> Path:
        return self.directory / f"{key}.json"

    def _belongs(self, record: R, key: str) -> bool:
        return self._key(record) == key

    @abc.abstractmethod
    def _key(self, record: R) -> str: ...

    @abc.abstractmethod
    def _has_ended(self, record: R) -> bool: ...


class AttemptRecords(RecordFolder[AttemptRecord]):
    kind = AttemptRecord

    def active(self, instance: str) -> AttemptRecord | None:
        return next((r for r in self.all() if (r.instance, r.phase) == (instance, "active")), None)

    def _key(self, record: AttemptRecord) -> str:
        return record.attempt

    def _has_ended(self, record: AttemptRecord) -> bool:
        return record.phase == "cleaned"

    def _belongs(self, record: AttemptRecord, key: str) -> bool:
        """Its directory will be removed one day, so it had better be the attempt's own."""
        return key == record.attempt == Path(record.directory).name


def make_directory(parent: Path, name: str) -> Path:
    directory = parent / name
    try:
        directory.mkdir(exist_ok=True, mode=0o700)
        sync_directory(parent)
    except OSError as error:
        raise MoorageError(f"{directory} cannot be made: {error.strerror}") from error
    return directory
