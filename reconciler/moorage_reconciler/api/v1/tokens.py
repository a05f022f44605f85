"""Tokens, join tokens, enrolment and rotation."""

from datetime import UTC, datetime

import structlog
from msgspec.structs import asdict, astuple

from moorage_common.wire import tokens as wire
from moorage_common.wire.enrolment import JOIN_PREFIX, Enrolment, NewJoinToken, Rotation, new_secret
from moorage_reconciler.access.enrolment import add_join_token, enrol_host, rotate_credential
from moorage_reconciler.access.tokens import create_token, revoke_token
from moorage_reconciler.api.v1.routing import Access, Routes, anyone, delete, get, post
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.errors import Forbidden
from moorage_reconciler.model.policy import Action, allows_some
from moorage_reconciler.model.token import HOST_ROLE, JOIN_ROLE, TOKENS, Caller, Token

log = structlog.get_logger()


def _holders_of(role: str, called: str) -> Access:
    def check(caller: Caller) -> None:
        if role not in caller.roles or caller.token_id is None:
            raise Forbidden(f"this needs {called}")

    return check


class TokenRoutes(Routes):
    ledger: Ledger

    @post("/tokens", status=201)
    async def create_token(self, body: wire.NewToken) -> wire.CreatedToken:
        """Issue a token. Its secret is in this answer and nowhere else."""
        secret = new_secret()
        return _created_view(await create_token(self.ledger, body, secret), secret)

    @get("/whoami", anyone)
    async def whoami(self, caller: Caller) -> wire.Identity:
        """Show whose token this is, and what it may do."""
        actions = tuple(each for each in Action if allows_some(caller.statements, each))
        return wire.Identity(caller.principal, caller.project, caller.is_admin, actions)

    @get("/tokens")
    async def list_tokens(self) -> wire.TokenList:
        """List tokens, without their secrets."""
        tokens = sorted(self.ledger.fleet.all(TOKENS), key=lambda token: token.created_at)
        return wire.TokenList(tuple(map(_view, tokens)))

    @delete("/tokens/{token_id}")
    async def revoke_token(self, token_id: str) -> None:
        """Revoke a token."""
        await revoke_token(self.ledger, token_id)


class EnrolmentRoutes(Routes):
    ledger: Ledger

    @post("/join-tokens", status=201)
    async def create_join_token(self, body: NewJoinToken) -> wire.CreatedToken:
        """Issue a token that an agent trades for its own credential."""
        secret = new_secret(JOIN_PREFIX)
        token = await self.ledger.write(lambda draft: add_join_token(draft, body, secret))
        log.info("created a join token", id=token.id, host=body.host, uses=body.uses)
        return _created_view(token, secret)

    @post("/enrol", _holders_of(JOIN_ROLE, "a join token"))
    async def enrol(self, caller: Caller, body: Enrolment) -> None:
        """Spend a join token on a credential for one host."""
        await self.ledger.write(lambda draft: enrol_host(draft, caller, body))
        log.info("host enrolled", host=body.name, host_id=body.host_id)

    @post("/enrol/rotate", _holders_of(HOST_ROLE, "a host's credential"))
    async def rotate(self, caller: Caller, body: Rotation) -> None:
        """Replace the credential that makes this call."""
        await self.ledger.write(lambda draft: rotate_credential(draft, caller, body.secret_hash))
        log.info("credential rotated", host=caller.principal, host_id=caller.host_id)


def _created_view(token: Token, secret: str) -> wire.CreatedToken:
    return wire.CreatedToken(**asdict(_view(token)), token=secret)


def _view(token: Token) -> wire.TokenView:
    return wire.TokenView(
        id=token.id,
        principal=token.principal,
        project=token.project,
        policy=token.policy_name,
        statements=tuple(wire.StatementView(*astuple(each)) for each in token.policy),
        created_at=datetime.fromtimestamp(token.created_at, UTC),
        expires_at=datetime.fromtimestamp(token.expires_at, UTC) if token.expires_at else None,
    )
