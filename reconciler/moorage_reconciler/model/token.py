"""Tokens, and who is calling."""

from msgspec import Struct
from msgspec.structs import force_setattr

from moorage_reconciler.model.policy import MEMBER, READER, Policy
from moorage_reconciler.model.provider import shared
from moorage_reconciler.model.table import Index, Record, Table

HOST_ROLE = "host"
JOIN_ROLE = "join"
CUSTOM_POLICY = "custom"

SHIPPED_POLICIES: dict[str, tuple[frozenset[str], Policy]] = {
    "admin": (frozenset(["admin", "service"]), MEMBER),
    "member": (frozenset(["member", "reader"]), MEMBER),
    "reader": (frozenset(["reader"]), READER),
    "service": (frozenset(["service"]), ()),
    "monitor": (frozenset(["monitor"]), ()),
}
"""Roles and statements by name. Only a role reaches beyond a project, and no document gives one."""


class Token(Record, frozen=True):
    id: str
    hash: str
    """Of the secret, which is never stored."""
    principal: str
    project: str | None
    policy_name: str
    roles: frozenset[str]
    created_at: float
    policy: Policy = ()
    expires_at: float | None = None
    host_id: str | None = None
    """Of the host whose credential this is. The principal is the name it enrolled with."""
    uses_left: int = 0
    """Of a join token."""


class Caller(Struct, frozen=True):
    principal: str
    project: str | None
    roles: frozenset[str]
    system_scope: bool = False
    policy: Policy | None = None
    """None when it follows from the roles, as under noauth and Keystone."""
    token_id: str | None = None
    host_id: str | None = None
    credentials: dict[str, object] | None = None
    """What Keystone said of its token, under the names that a policy file uses."""

    @property
    def is_admin(self) -> bool:
        return "admin" in self.roles and not self.system_scope

    @property
    def statements(self) -> Policy:
        if self.policy is not None:
            return self.policy
        if self.is_admin or "member" in self.roles:
            return MEMBER
        return READER if "reader" in self.roles else ()


def _compact(token: Token) -> Token:
    for name in ("policy_name", "roles"):
        force_setattr(token, name, shared(getattr(token, name)))
    return token


TOKENS = Table("token", Token, key=lambda token: token.hash, from_store=_compact)
TOKENS_BY_ID = Index(TOKENS, lambda token: (token.id,))
CREDENTIALS_BY_HOST = Index(TOKENS, lambda token: (token.host_id,) if token.host_id else ())
CREDENTIALS_BY_NAME = Index(TOKENS, lambda token: (token.principal,) if token.host_id else ())
