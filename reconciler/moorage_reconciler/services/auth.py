"""Telling who is calling, from a request's headers."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import structlog

from moorage_common.files import write_durably
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.errors import Unauthenticated
from moorage_reconciler.model.token import TOKENS, Caller, Token, hash_secret

Headers = Mapping[bytes, bytes]
"""By lower-case name."""

log = structlog.get_logger()


class Authenticator(Protocol):
    async def authenticate(self, headers: Headers) -> Caller:
        """Raises Unauthenticated, or Unavailable when it cannot tell."""


def presented_token(headers: Headers) -> str:
    token = headers.get(b"x-auth-token")
    if token is None:
        scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
        token = credentials.strip() if scheme.lower() == b"bearer" else None
    if not token:
        raise Unauthenticated("a token is required, as X-Auth-Token or Authorization: Bearer")
    return token.decode("latin-1")


class NoAuth:
    """Believes the headers, as Placement's noauth2 does."""

    async def authenticate(self, headers: Headers) -> Caller:
        user, _, project = presented_token(headers).partition(":")
        if (listed := headers.get(b"x-roles")) is not None:
            roles = frozenset(role.strip().lower() for role in listed.decode("latin-1").split(","))
        else:
            roles = frozenset(["admin"] if user == "admin" else [])
        project = headers.get(b"x-project-id", b"").decode("latin-1") or project or user
        system_scope = bool(headers.get(b"openstack-system-scope"))
        return Caller(user, None if system_scope else project, roles, system_scope)


class TokenAuth:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    async def authenticate(self, headers: Headers) -> Caller:
        token = self._ledger.fleet.get(TOKENS, hash_secret(presented_token(headers)))
        if token is None:
            raise Unauthenticated("the token is not valid")
        return Caller(token.principal, token.project, token.roles)


async def ensure_admin_token(ledger: Ledger, path: Path) -> None:
    """Whoever can write the state directory is an administrator: a lost file is made anew."""
    secret = path.read_text(errors="replace").strip() if path.exists() else ""
    if ledger.fleet.get(TOKENS, hash_secret(secret)) is not None:
        return
    secret = f"mrg_{secrets.token_urlsafe(32)}"
    roles = frozenset(["admin", "service"])
    token = Token(hash_secret(secret), "admin", "admin", roles, ledger.clock())
    write_durably(path, f"{secret}\n".encode())
    await ledger.write(lambda draft: draft.put(TOKENS, token))
    log.info("wrote an admin token", path=str(path))
