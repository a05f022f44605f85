"""Tokens, and who is calling."""

import hashlib

from msgspec import Struct

from moorage_reconciler.model.table import Record, Table


class Token(Record, frozen=True):
    hash: str
    """Of the secret, which is never stored."""
    principal: str
    project: str
    roles: frozenset[str]
    created_at: float


class Caller(Struct, frozen=True):
    principal: str
    project: str | None
    roles: frozenset[str]
    system_scope: bool = False

    @property
    def is_admin(self) -> bool:
        return "admin" in self.roles and not self.system_scope


def hash_secret(secret: str) -> str:
    # A secret is 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


TOKENS = Table("token", Token, key=lambda token: token.hash)
