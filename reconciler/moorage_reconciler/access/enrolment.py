"""Join tokens and hosts' credentials. A credential speaks for one host ID and nothing else."""

from msgspec.structs import replace

from moorage_common.wire.enrolment import Enrolment, NewJoinToken, hash_secret
from moorage_reconciler.access.tokens import new_token_id
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.model.errors import Conflict, Forbidden, Unauthenticated
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.host import HOSTS, HOSTS_BY_NAME
from moorage_reconciler.model.lookup import new_name
from moorage_reconciler.model.table import Index
from moorage_reconciler.model.token import (
    CREDENTIALS_BY_HOST,
    CREDENTIALS_BY_NAME,
    HOST_ROLE,
    JOIN_ROLE,
    TOKENS,
    TOKENS_BY_ID,
    Caller,
    Token,
)

_ANY_HOST = "*"
_JOIN_TOKENS = Index(TOKENS, lambda token: token.roles & {JOIN_ROLE})


def require_host(fleet: FleetView, caller: Caller, host_id: str, name: str | None = None) -> None:
    """An administrator may speak for any host."""
    if caller.is_admin:
        return
    if caller.host_id != host_id:
        raise Forbidden("this credential belongs to another host")
    if name is not None and name != caller.principal and _is_taken(fleet, name, host_id):
        raise Forbidden(f"the name {name} belongs to another host")


def require_witness(caller: Caller, name: str) -> None:
    """A witness is known by its name alone, so it has to be the name that was enrolled."""
    if not caller.is_admin and name != caller.principal:
        raise Forbidden(f"this credential is for {caller.principal}; enrol again as {name}")


def revoke_credentials(draft: Draft, host_id: str) -> None:
    for credential in draft.find(CREDENTIALS_BY_HOST, host_id):
        draft.delete(TOKENS, credential.hash)


def add_join_token(draft: Draft, wanted: NewJoinToken, secret: str) -> Token:
    host = new_name(wanted.host, "host") if wanted.host else _ANY_HOST
    for old in draft.find(_JOIN_TOKENS, JOIN_ROLE):
        if (old.expires_at or 0) < draft.now:
            draft.delete(TOKENS, old.hash)
    token = _token(JOIN_ROLE, host, hash_secret(secret), draft.now)
    token = replace(token, expires_at=draft.now + wanted.expires_in, uses_left=wanted.uses)
    draft.put(TOKENS, token)
    return token


def enrol_host(draft: Draft, caller: Caller, host: Enrolment) -> None:
    join = _token_of(draft, caller)
    _check_newcomer(draft, join, host)
    revoke_credentials(draft, host.host_id)
    credential = _token(HOST_ROLE, host.name, host.secret_hash, draft.now)
    _add(draft, replace(credential, host_id=host.host_id))
    if join.uses_left > 1:
        draft.put(TOKENS, replace(join, uses_left=join.uses_left - 1))
    else:
        draft.delete(TOKENS, join.hash)


def rotate_credential(draft: Draft, caller: Caller, secret_hash: str) -> None:
    old = _token_of(draft, caller)
    draft.delete(TOKENS, old.hash)
    _add(draft, replace(old, id=new_token_id(), hash=secret_hash, created_at=draft.now))


def _token(role: str, principal: str, secret_hash: str, now: float) -> Token:
    return Token(new_token_id(), secret_hash, principal, None, role, frozenset([role]), now)


def _token_of(draft: Draft, caller: Caller) -> Token:
    """Looked up again inside the write, so that a last use cannot be made twice."""
    token = draft.find_one(TOKENS_BY_ID, caller.token_id or "")
    if token is None:
        raise Unauthenticated("the token is not valid")
    return token


def _add(draft: Draft, credential: Token) -> None:
    if draft.get(TOKENS, credential.hash) is not None:
        raise Conflict("that secret is in use; make another")
    draft.put(TOKENS, credential)


def _is_taken(fleet: FleetView, name: str, host_id: str) -> bool:
    """By a host, or by a credential whose host has not reported a tree."""
    enrolled = (each.host_id or "" for each in fleet.find(CREDENTIALS_BY_NAME, name))
    holders = {each for each in enrolled if fleet.get(HOSTS, each) is None}
    return bool((holders | {each.id for each in fleet.find(HOSTS_BY_NAME, name)}) - {host_id})


def _check_newcomer(fleet: FleetView, join: Token, host: Enrolment) -> None:
    known = fleet.get(HOSTS, host.host_id)
    credential = fleet.find_one(CREDENTIALS_BY_HOST, host.host_id)
    known_as = known.name if known else credential and credential.principal
    if join.principal == _ANY_HOST:
        if known_as or _is_taken(fleet, host.name, host.host_id):
            raise Conflict(
                f"the name {host.name} or this host's ID is enrolled already; to enrol it again, "
                f"use a token from `moorage token join --host {host.name}`"
            )
    elif host.name != join.principal or known_as not in (None, join.principal):
        raise Forbidden("this join token was made for another host")
