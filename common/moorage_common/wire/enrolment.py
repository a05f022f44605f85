"""Trading a join token for a host's own credential, and rotating that.

The agent makes its secret itself and stores it before it sends the hash. So the secret never
crosses the network to be issued, and an answer that is lost costs nothing.
"""

import hashlib
import secrets
from typing import Annotated

from msgspec import Meta

from moorage_common.wire.base import Input, Name, Uuid, Wire

SECRET_PREFIX = "mrg_"
JOIN_PREFIX = "mrg_join."
ENROL_PATH = "/v1/enrol"
ROTATE_PATH = "/v1/enrol/rotate"

SecretHash = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}$", max_length=64)]


def new_secret(prefix: str = SECRET_PREFIX) -> str:
    return prefix + secrets.token_urlsafe(32)


def hash_secret(secret: str) -> str:
    # A secret is 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class NewJoinToken(Input, frozen=True):
    host: Name | None = None
    """The one name that it may enrol. Only such a token can enrol a known host again."""
    uses: Annotated[int, Meta(ge=1, le=1_000_000)] = 1
    expires_in: Annotated[float, Meta(gt=0, le=1e8)] = 3600.0


class Enrolment(Wire, frozen=True):
    host_id: Uuid
    name: Name
    secret_hash: SecretHash


class Rotation(Wire, frozen=True):
    secret_hash: SecretHash
