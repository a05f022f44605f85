"""`/v1/tokens`."""

from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta

from moorage_common.wire.base import Input, Name, Wire

ProjectName = Annotated[
    str, Meta(min_length=1, max_length=255, pattern=r"^[^\x00-\x1f\x7f/]+$(?!\n)")
]


class NewToken(Input, frozen=True):
    principal: Name
    project: ProjectName | None = None
    """Needed unless the policy is admin, service or monitor."""
    policy: Any = "member"
    """The name of a shipped policy, or a document: `{"statements": [...]}`."""
    expires_in: Annotated[float, Meta(gt=0, le=1e10)] | None = None
    """Seconds."""


class StatementView(Wire, frozen=True):
    effect: str
    actions: tuple[str, ...]
    resources: tuple[str, ...]


class TokenView(Wire, frozen=True):
    id: str
    principal: str
    project: str | None
    policy: str
    statements: tuple[StatementView, ...]
    created_at: datetime
    expires_at: datetime | None


class CreatedToken(TokenView, frozen=True):
    token: str
    """The secret. It is not stored, and cannot be shown again."""


class TokenList(Wire, frozen=True):
    tokens: tuple[TokenView, ...]


class Identity(Wire, frozen=True):
    principal: str
    project: str | None
    admin: bool
    actions: tuple[str, ...] = ()
    """Those that its policy allows on anything."""
