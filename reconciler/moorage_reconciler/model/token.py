"""Tokens, and who is calling."""

import hashlib

from msgspec import Struct

from moorage_reconciler.model.policy import MEMBER, READER, Policy
from moorage_reconciler.model.table import Index, Record, Table

SECRET_PREFIX = "mrg_"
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


class Caller(Struct, frozen=True):
    principal: str
    project: str | None
    roles: frozenset[str]
    system_scope: bool = False
    policy: Policy | None = None
    """None when it follows from the roles, as under noauth and Keystone."""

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


def hash_secret(secret: str) -> str:
    # A secret is 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


TOKENS = Table("token", Token, key=lambda token: token.hash)
TOKENS_BY_ID = Index(TOKENS, lambda token: (token.id,))
