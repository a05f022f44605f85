"""Telling who is calling, from a request's headers."""

import codecs
from collections.abc import Mapping
from typing import Protocol

from moorage_common.wire.enrolment import SECRET_PREFIX, hash_secret
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.errors import Unauthenticated
from moorage_reconciler.model.token import TOKENS, Caller

Headers = Mapping[bytes, bytes]
"""By lower-case name."""
RequestLine = tuple[str, str]
"""The method and the path, for a token that is good for some requests only."""

NO_REQUEST = ("", "")


class Authenticator(Protocol):
    async def authenticate(self, headers: Headers, request: RequestLine = NO_REQUEST) -> Caller:
        """Raises Unauthenticated, or Unavailable when it cannot tell."""


def presented_token(headers: Headers) -> str:
    token = headers.get(b"x-auth-token")
    if token is None:
        scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
        token = credentials.strip() if scheme.lower() == b"bearer" else None
    if not token:
        raise Unauthenticated("a token is required, as X-Auth-Token or Authorization: Bearer")
    return token.removeprefix(codecs.BOM_UTF8).decode("latin-1")  # As `$(cat FILE)` passes it on.


def with_storage_token(headers: Headers) -> Headers:
    """keystonemiddleware also takes a token under Swift's name for it."""
    if b"x-auth-token" not in headers and b"x-storage-token" in headers:
        return {**headers, b"x-auth-token": headers[b"x-storage-token"]}
    return headers


class NoAuth:
    """Believes the headers, as Placement's noauth2 does. A real token still means what it says."""

    def __init__(self, issued: Authenticator | None = None) -> None:
        self._issued = issued

    async def authenticate(self, headers: Headers, request: RequestLine = NO_REQUEST) -> Caller:
        token = presented_token(headers)
        if self._issued and token.startswith(SECRET_PREFIX):
            return await self._issued.authenticate(headers)
        user, _, project = token.partition(":")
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

    async def authenticate(self, headers: Headers, request: RequestLine = NO_REQUEST) -> Caller:
        digest = hash_secret(presented_token(headers))
        token = self._ledger.fleet.get(TOKENS, digest)
        if token is None:
            raise Unauthenticated("the token is not valid")
        if token.expires_at is not None and token.expires_at <= self._ledger.clock():
            raise Unauthenticated("the token has expired")
        return Caller(
            token.principal,
            token.project,
            token.roles,
            policy=token.policy,
            token_id=token.id,
            host_id=token.host_id,
        )


class Fresh:
    """Every request passes here first, so none is answered from memory that has gone stale."""

    def __init__(self, ledger: Ledger, inner: Authenticator) -> None:
        self._ledger, self._inner = ledger, inner

    async def authenticate(self, headers: Headers, request: RequestLine = NO_REQUEST) -> Caller:
        await self._ledger.fresh()
        return await self._inner.authenticate(headers, request)
