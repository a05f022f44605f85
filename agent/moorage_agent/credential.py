"""The token that the agent presents: its own credential, or one that it was given."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

import structlog

from moorage_common.client import Client
from moorage_common.errors import ApiError, MoorageError
from moorage_common.files import secret_in, write_durably
from moorage_common.local import find_endpoint, given_token
from moorage_common.wire.enrolment import (
    ENROL_PATH,
    JOIN_PREFIX,
    ROTATE_PATH,
    Enrolment,
    Rotation,
    hash_secret,
    new_secret,
)
from moorage_common.wire.tokens import Identity

CREDENTIAL_FILE = "credential"

log = structlog.get_logger()


class Credential:
    """A new secret is stored as `credential.next` before the reconciler hears of it.

    After a crash or a lost answer one of the two files is valid, and `renew` finds out which.
    """

    def __init__(self, url: str | None, state_dir: Path) -> None:
        self._url = url
        self._file = state_dir / CREDENTIAL_FILE
        self._next = self._file.with_suffix(".next")
        given = given_token()
        self._join = given if given and given.startswith(JOIN_PREFIX) else None
        self._given = None if self._join else given

    def client(self) -> Client:
        """It follows the credential through an enrolment or a rotation."""
        return Client(self._url, self._secret)

    def renew(self, host_id: str, name: str) -> bool:
        """After a 401: take up a stored secret or spend the join token. False if neither helps."""
        if self._given:
            return False
        with self._locked():
            if self._finish_interrupted() or self._works(_read(self._file)):
                return True
            if self._join is None:
                return False
            enrolment = Enrolment(host_id, name, self._prepare())
            self._adopt_next(self._join, ENROL_PATH, enrolment)
            self._join = None  # Or a token with uses left would undo a revocation.
        log.info("enrolled", credential=str(self._file))
        return True

    def rotate(self) -> None:
        if not (self._file.exists() or self._next.exists()):
            raise MoorageError(f"there is no {self._file}; enrol with a join token first")
        with self._locked():
            self._finish_interrupted()
            self._adopt_next(_read(self._file), ROTATE_PATH, Rotation(self._prepare()))

    def stored(self) -> list[str]:
        """Two secrets, if an enrolment or a rotation was interrupted."""
        return [secret for path in (self._file, self._next) if (secret := _read(path))]

    def _secret(self) -> str | None:
        if secret := self._given or _read(self._file):
            return secret
        return None if self._join else find_endpoint(self._url, None).token

    def _prepare(self) -> str:
        # A request whose answer was lost may yet take effect, so its secret is used again.
        secret = _read(self._next) or new_secret()
        write_durably(self._next, f"{secret}\n".encode())
        _hand_to_the_agent(self._next)
        return hash_secret(secret)

    def _adopt_next(self, token: str | None, path: str, body: object) -> None:
        with Client(self._url, lambda: token) as client:
            client.call("POST", path, type(None), body=body)
        self._next.replace(self._file)

    def _finish_interrupted(self) -> bool:
        if worked := self._works(_read(self._next)):
            self._next.replace(self._file)
        return worked

    def _works(self, secret: str | None) -> bool:
        if secret is None:
            return False
        try:
            with Client(self._url, secret) as client:
                client.call("GET", "/v1/whoami", Identity)
        except ApiError as error:
            if error.status != 401:
                raise
            return False
        return True

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """`rotate` runs beside the daemon."""
        path = self._file.with_suffix(".lock")
        with path.open("a") as lock:
            _hand_to_the_agent(path)
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _hand_to_the_agent(path: Path) -> None:
    """Root may rotate the credential of an agent that runs as the state directory's owner."""
    if os.geteuid() == 0 and (owner := path.parent.stat()).st_uid != 0:
        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def _read(path: Path) -> str | None:
    """None for a missing or damaged file, which a join token can then replace."""
    try:
        secret = secret_in(path.read_bytes())
    except FileNotFoundError:
        return None
    return secret if secret and secret.isascii() and secret.isprintable() else None
