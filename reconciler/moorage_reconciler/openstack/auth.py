"""Telling who is calling by asking Keystone, with the outcomes of keystonemiddleware.

That library is not used, because it costs more for a cached token than a whole claim does.
"""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Callable
from datetime import datetime
from http import HTTPStatus
from typing import Any

import structlog
from msgspec import Struct
from msgspec.structs import replace

from moorage_common.wire.enrolment import SECRET_PREFIX, hash_secret
from moorage_reconciler.access.auth import (
    NO_REQUEST,
    Authenticator,
    Headers,
    RequestLine,
    presented_token,
    with_storage_token,
)
from moorage_reconciler.model.errors import Unauthenticated, Unavailable
from moorage_reconciler.model.token import Caller
from moorage_reconciler.openstack.access_rules import AccessRule, any_allows
from moorage_reconciler.openstack.authtoken import AuthToken
from moorage_reconciler.openstack.clients.nova import timestamp
from moorage_reconciler.openstack.clients.session import CloudError, Session, unless

MOST_CACHED = 10_000

_MOST_WAITING = 1000
_LONGEST_TOKEN = 8192
_RETRY_SECONDS = 0.1
_NOT_VALID = "the token is not valid"

log = structlog.get_logger()


class _Named(Struct):
    id: str | None = None
    name: str = ""


class _InDomain(_Named):
    domain: _Named | None = None


class _ApplicationCredential(Struct):
    access_rules: list[AccessRule] | None = None


class _CatalogEntry(Struct):
    type: str


class _Token(Struct):
    expires_at: datetime | None
    """Null for a token that never expires."""
    user: _InDomain | None = None
    project: _InDomain | None = None
    domain: _Named | None = None
    system: dict[str, bool] | None = None
    is_admin_project: bool = True
    roles: list[_Named] | None = None
    bind: dict[str, object] | None = None
    application_credential: _ApplicationCredential | None = None
    catalog: list[_CatalogEntry] = []


class _Validated(Struct):
    token: _Token


class _Vouched(Struct, frozen=True):
    """What Keystone said of a token. The times are on our own clock."""

    caller: Caller
    credentials: dict[str, Any]
    expires_at: float
    cached_until: float
    bind_holds: bool
    access_rules: list[AccessRule] | None
    in_catalog: bool
    """Whether the token's catalog has our service. It is asked only if there are access rules."""


class KeystoneAuth:
    """Tokens that the reconciler issued itself go on working, and are never shown to Keystone."""

    def __init__(
        self,
        config: AuthToken,
        issued: Authenticator,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._session = Session(config.cloud, (_RETRY_SECONDS,) * config.http_request_max_retries)
        self._config = config
        self._service_roles = frozenset(config.service_token_roles)
        self._issued = issued
        self._clock = clock
        self._cache: OrderedDict[str, _Vouched] = OrderedDict()
        self._asking: dict[tuple[str, bool], asyncio.Task[_Vouched]] = {}

    async def aclose(self) -> None:
        self._session.close()

    async def authenticate(self, headers: Headers, request: RequestLine = NO_REQUEST) -> Caller:
        try:
            headers = with_storage_token(headers)
            token = presented_token(headers)
            if token.startswith(SECRET_PREFIX):
                return await self._issued.authenticate(headers, request)
            if service_token := headers.get(b"x-service-token"):
                return await self._through_service(token, service_token.decode("latin-1"), request)
            return self._admit(await self._vouched(token), request)
        except Unauthenticated as error:
            error.challenge = f'Keystone uri="{self._config.www_authenticate_uri}"'
            raise

    async def _through_service(self, token: str, service_token: str, asked: RequestLine) -> Caller:
        """A service may act for a user whose token has expired, and beyond its access rules."""
        config = self._config
        try:
            service = await self._vouched(service_token)
            has_role = not self._service_roles.isdisjoint(service.credentials["roles"])
            if not (service.bind_holds and (has_role or not config.service_token_roles_required)):
                raise Unauthenticated("it has none of the service_token_roles, or is bound")
        except Unauthenticated as error:
            if not config.delay_auth_decision:
                raise Unauthenticated(f"X-Service-Token is refused: {error}") from None
            return self._admit(await self._vouched(token), asked)
        user = await self._vouched(token, allow_expired=has_role)
        self._check_service_type(user)
        shown = ("user_id", "user_domain_id", "project_id", "project_domain_id", "roles")
        added = {f"service_{name}": service.credentials[name] for name in shown}
        return replace(user.caller, credentials=user.credentials | added)

    def _admit(self, user: _Vouched, request: RequestLine) -> Caller:
        if user.access_rules is not None:
            self._check_service_type(user)
            if not any_allows(user.access_rules, str(self._config.service_type), *request):
                raise Unauthenticated("the access rules of the token do not allow this request")
        if not user.bind_holds:
            raise Unauthenticated("the token does not meet enforce_token_bind")
        return user.caller

    def _check_service_type(self, user: _Vouched) -> None:
        if user.access_rules is not None and not user.in_catalog:
            raise Unauthenticated(
                "the token has access rules, so service_type in [keystone_authtoken] "
                "must name this service as the catalog does"
            )

    async def _vouched(self, token: str, allow_expired: bool = False) -> _Vouched:
        key, now = hash_secret(token), self._clock()
        if (found := self._cache.get(key)) and now < found.cached_until:
            self._cache.move_to_end(key)
        else:
            found = await self._ask_once(token, key, allow_expired)
        if found.expires_at <= now and not allow_expired:
            raise Unauthenticated("the token has expired")
        return found

    async def _ask_once(self, token: str, key: str, allow_expired: bool) -> _Vouched:
        """Many requests with one new token make one validation."""
        sendable = len(token) <= _LONGEST_TOKEN and token.isascii() and token.isprintable()
        if not sendable or token.startswith(SECRET_PREFIX):
            raise Unauthenticated(_NOT_VALID)
        if (key, allow_expired) not in self._asking:
            if len(self._asking) >= _MOST_WAITING:
                raise Unavailable("too many tokens are waiting for Keystone", retry_after=1)
            validation = self._validate(token.strip(), key, allow_expired)
            self._asking[key, allow_expired] = asyncio.create_task(validation)
        return await asyncio.shield(self._asking[key, allow_expired])

    async def _validate(self, token: str, key: str, allow_expired: bool) -> _Vouched:
        self._cache.pop(key, None)
        expired = ["allow_expired=1"] if allow_expired else []
        try:
            # The wait for a turn counts too. While Keystone hangs, that grows with every caller.
            async with asyncio.timeout(self._session.timeout):
                info = await self._fetch(token, "nocatalog", *expired)
                if _access_rules(info) is not None:  # The catalog costs Keystone much.
                    info = await self._fetch(token, *expired)
        except (CloudError, TimeoutError) as error:
            log.warning("cannot validate a token", cause=str(error) or "no answer in time")
            why = "Keystone cannot be reached to check the token"
            if self._config.delay_auth_decision:
                raise Unauthenticated(why) from None
            raise Unavailable(why, retry_after=1) from None
        finally:
            del self._asking[key, allow_expired]
        if info.user is None or info.user.id is None:
            raise Unauthenticated(_NOT_VALID)
        left = timestamp(info.expires_at) - time.time() if info.expires_at else math.inf
        credentials = _credentials(info.user, info)
        self._cache[key] = vouched = _Vouched(
            _caller(credentials),
            credentials,
            self._clock() + left,
            self._clock() + self._config.token_cache_time,
            _bind_holds(self._config.enforce_token_bind, info.bind or {}),
            _access_rules(info),
            any(each.type == self._config.service_type for each in info.catalog),
        )
        if len(self._cache) > MOST_CACHED:
            self._cache.popitem(last=False)
        return vouched

    async def _fetch(self, token: str, *query: str) -> _Token:
        url = f"{self._session.url}/auth/tokens?{'&'.join(query)}".rstrip("?")
        # Without the second header, Keystone hides a token that has access rules.
        headers = {"X-Subject-Token": token, "OpenStack-Identity-Access-Rules": "1"}
        request = self._session.call("Keystone", "GET", url, _Validated, headers)
        found = await unless(HTTPStatus.NOT_FOUND, request)
        return found.token if found else _Token(None)


def _access_rules(info: _Token) -> list[AccessRule] | None:
    return info.application_credential.access_rules if info.application_credential else None


def _bind_holds(mode: str, bind: dict[str, object]) -> bool:
    """We verify no kind of binding. keystonemiddleware knows Kerberos, so that one must be met."""
    if mode == "permissive":
        return "kerberos" not in bind
    return mode == "disabled" or (mode == "strict" and not bind)


def _credentials(user: _InDomain, info: _Token) -> dict[str, Any]:
    project = info.project or _InDomain()
    return {
        "user_id": user.id,
        "user_domain_id": user.domain and user.domain.id,
        "project_id": project.id,
        "project_domain_id": project.domain and project.domain.id,
        "domain_id": info.domain and info.domain.id,
        "system_scope": "all" if info.system else None,
        "is_admin_project": info.is_admin_project,
        "roles": [each.name for each in info.roles or ()],
    }


def _caller(credentials: dict[str, Any]) -> Caller:
    """Placement's policy takes project-scoped tokens only, so any other has no rights."""
    user, project = credentials["user_id"], credentials["project_id"]
    roles = frozenset(map(str.lower, credentials["roles"] if project else ()))
    return Caller(user, project, roles, system_scope=not project, credentials=credentials)
