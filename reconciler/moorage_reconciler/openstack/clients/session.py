"""Requests to a cloud through keystoneauth: a few at a time, and tried again where that is safe."""

import asyncio
import functools
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
from keystoneauth1 import exceptions
from keystoneauth1.access import AccessInfo
from openstack.config.cloud_region import CloudRegion
from requests import RequestException, Response

from moorage_common.errors import ConfigError, MoorageError
from moorage_common.trust import verifying_context
from moorage_reconciler.openstack.clients.clouds import address_of

T = TypeVar("T")

CONCURRENCY = 8
RETRY_PAUSES = (0.2, 0.5, 1.0, 2.0)

_CONNECT_SECONDS = 10.0
_PART_BYTES = 512 * 1024
_LONGEST_RETRY_AFTER = 30.0
_MOST_TOKENS_TRIED = 4
"""A request may wait so long for its turn that the next token has run out too."""


class CloudError(MoorageError):
    """A service gave no usable answer. A write that gets this may still have been made."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class CloudRefused(CloudError):
    """A service answered 4xx, so the request changed nothing."""

    def __init__(self, message: str, status: int, code: str | None = None) -> None:
        super().__init__(message, code)
        self.status = status


class CloudFailed(CloudError):
    """A service answered 500 itself, so it is there."""


class TokenRefused(CloudError):
    """A service answered 401 to a caller's own token."""


class TokenForbidden(CloudError):
    """A service answered 403 to a caller's own token."""


class Redirected(CloudError):
    """Only Keystone's redirections are followed, since the token would go along."""


class SignInRefused(CloudError):
    """Keystone answered 4xx. That is no CloudRefused, lest it pass for another service's 404."""


async def unless(status: int, request: Awaitable[T]) -> T | None:
    """The answer, or None if the request is refused with this status."""
    try:
        return await request
    except CloudRefused as error:
        if error.status != status:
            raise
        return None


class Session:
    """It sends nothing until it is asked to."""

    def __init__(self, cloud: CloudRegion, pauses: tuple[float, ...] | None = None) -> None:
        self.cloud = cloud
        self.url = address_of(cloud)
        self.pauses = RETRY_PAUSES if pauses is None else pauses
        self.timeout = float(cloud.config["api_timeout"])
        self.access: AccessInfo | None = None
        """What Keystone said when we last signed in."""
        self._http = cloud.get_session()
        timeouts: Any = (min(self.timeout, _CONNECT_SECONDS), self.timeout)
        self._http.timeout = timeouts  # It goes to requests, which takes one for connecting too.
        self._credentials: Mapping[str, str] | None = None
        self._signing_in: asyncio.Task[Mapping[str, str]] | None = None
        self._turns = asyncio.Semaphore(CONCURRENCY)
        self._load_certificates()

    def close(self) -> None:
        self._http.close()

    def _load_certificates(self) -> None:
        """At once, so that a bad file is named. Also, requests would not trust the system's CAs."""
        verify, cert = self.cloud.get_requests_verify_args()
        try:
            context = verifying_context(verify if isinstance(verify, str) else None)
            if cert:
                chain, key = (cert, None) if isinstance(cert, str) else cert
                context.load_cert_chain(chain, key, password="")
        except OSError as error:
            config = self.cloud.config
            named = ", ".join(f"{k} {config[k]}" for k in ("cacert", "cert", "key") if k in config)
            cause = f"cannot load {named}: {error.strerror or error}"
            raise ConfigError(f"cloud {self.cloud.name!r}: {cause}") from error
        if verify:
            adapter: Any = self._http.adapters["https://"]
            adapter.poolmanager.connection_pool_kw.setdefault("ssl_context", context)

    async def sign_in(self) -> Mapping[str, str]:
        """The headers that say who we are. All who wait share one attempt, and its failure."""
        if self._credentials is not None:
            return self._credentials
        if self._signing_in is None or self._signing_in.done():
            self._signing_in = asyncio.create_task(self._sign_in())
            self._signing_in.add_done_callback(_heed)
        return await asyncio.shield(self._signing_in)

    async def _sign_in(self) -> Mapping[str, str]:
        self._http.invalidate()
        try:
            headers = await self._try("Keystone", self.url, self._http.get_auth_headers, True)
        except CloudRefused as error:
            if error.status == HTTPStatus.UNAUTHORIZED:
                raise SignInRefused(
                    f"Keystone at {self.url} refused the credentials; "
                    "check the user, the secret, the project and their domains"
                ) from None
            busy = error.status == HTTPStatus.TOO_MANY_REQUESTS
            raise (CloudError if busy else SignInRefused)(str(error)) from error
        except (LookupError, TypeError, AttributeError):
            raise CloudError(f"Keystone at {self.url} gave no token") from None
        self.access = getattr(self._http.auth, "auth_ref", None)
        self._credentials = dict(headers or {})
        return self._credentials

    async def offers(self, service: str) -> bool:
        """Whether this region has the service at all, on whichever interface."""
        cloud = self.cloud
        await self.sign_in()
        if cloud.get_endpoint(service):
            return True
        kind, region = cloud.get_service_type(service), cloud.get_region_name(service)
        catalog = self.access.service_catalog if self.access else None
        return catalog is not None and bool(catalog.get_endpoint_data_list(kind, [], region))

    async def endpoint(self, service: str) -> str:
        cloud = self.cloud
        await self.sign_in()
        if override := cloud.get_endpoint(service):
            project = self.access.project_id if self.access else None
            return override.replace("%(project_id)s", project or "").rstrip("/")
        if self.access is None:
            if service == "placement":
                return self.url
            raise ConfigError(f"without Keystone, {service}_endpoint_override must be set")
        listed = functools.partial(
            self.access.service_catalog.get_endpoint_data_list,
            cloud.get_service_type(service),
            service_name=cloud.get_service_name(service),
        )
        interface, region = cloud.get_interface(service) or "public", cloud.get_region_name(service)
        if isinstance(interface, str):
            interface = interface.lower().removesuffix("url")
        fitting = listed(interface, region)
        regions = sorted({str(each.region_name) for each in fitting})
        if len(regions) == 1:
            return str(fitting[0].url).rstrip("/")
        if regions:  # One region's Nova with another's Placement would make orphans of everything.
            raise ConfigError(
                f"cloud {cloud.name!r} has regions {', '.join(regions)}; set region_name"
            )
        where = f" in region {region}" if region else ""
        others = ", ".join(f"{each.interface} in {each.region_name}" for each in listed([]))
        raise ConfigError(
            f"the catalog of cloud {cloud.name!r} has no {interface} {service} endpoint{where}; "
            f"it has {others or 'none'}"
        )

    async def call(
        self,
        service: str,
        method: str,
        url: str,
        answer: type[T],
        headers: Mapping[str, str],
        body: object = None,
        token: str | None = None,
    ) -> T:
        """With this token, or with ours and a new one if that has been revoked or has run out."""
        decode = functools.partial(_decoded, service, kind=answer)
        headers = {"Accept": "application/json", **headers}
        return await self._exchange(service, method, url, decode, headers, token, json=body)

    async def download(self, service: str, url: str) -> "Body":
        """It takes a turn only until the answer begins."""
        headers = {"Accept-Encoding": "identity"}
        return await self._exchange(service, "GET", url, Body, headers, None, stream=True)

    async def _exchange(
        self,
        service: str,
        method: str,
        url: str,
        read: Callable[[Response], T],
        headers: Mapping[str, str],
        token: str | None,
        **options: Any,
    ) -> T:
        def send(credentials: Mapping[str, str]) -> T:
            response = self._http.request(
                url,
                method,
                headers={**headers, **credentials},
                authenticated=False,
                redirect=5 if service == "Keystone" else 0,
                raise_exc=False,
                log=False,
                **options,
            )
            if response.status_code > HTTPStatus.MULTIPLE_CHOICES:
                _ = response.content  # Here, and not later on the event loop.
                raise exceptions.HttpError(response=response)
            return read(response)

        tries_left = _MOST_TOKENS_TRIED
        while True:
            credentials = {"X-Auth-Token": token} if token else await self.sign_in()
            tries_left -= 1
            try:
                attempt = functools.partial(send, credentials)
                return await self._try(service, url, attempt, repeatable=method == "GET")
            except CloudRefused as error:
                if token and error.status == HTTPStatus.UNAUTHORIZED:
                    raise TokenRefused(str(error)) from None
                if token and error.status == HTTPStatus.FORBIDDEN:
                    raise TokenForbidden(str(error)) from None
                if error.status != HTTPStatus.UNAUTHORIZED or not tries_left:
                    raise
            if credentials is self._credentials:
                self._credentials = None

    async def _try(self, service: str, url: str, attempt: Callable[[], T], repeatable: bool) -> T:
        """What is not `repeatable` is sent again only if it surely had no effect."""
        pauses = iter(self.pauses)
        while True:
            try:
                return await self._in_turn(attempt)
            except (exceptions.ClientException, ValueError) as error:
                pause, asked = next(pauses, None), _wait_after(error, repeatable)
                if pause is None or asked is None:
                    raise _failure(service, url, error) from None
            await asyncio.sleep(max(pause, asked))

    async def _in_turn(self, attempt: Callable[[], T]) -> T:
        """A thread cannot be stopped, so it keeps its turn even if the caller gives up."""
        await self._turns.acquire()
        ended = _in_thread(attempt)
        ended.add_done_callback(lambda _: self._turns.release())
        return await asyncio.shield(ended)


class Body:
    """Of an answer that has begun. A thread reads each part, and the event loop passes it on."""

    def __init__(self, response: Response) -> None:
        self._response = response
        self._parts = response.iter_content(_PART_BYTES)
        length = response.headers.get("Content-Length", "")
        is_empty = response.status_code == HTTPStatus.NO_CONTENT
        self.size = 0 if is_empty else int(length) if length.isdecimal() else None

    async def read(self) -> bytes:
        try:
            return await asyncio.shield(_in_thread(lambda: next(self._parts, b"")))
        except RequestException as error:
            cause = type(error).__name__
            raise CloudError(f"the answer to {_asked(self._response)} broke off: {cause}") from None

    def close(self) -> None:
        _in_thread(self._response.close)  # It waits for a read that is under way.


def _in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    outcome = Future[T]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    ended = asyncio.wrap_future(outcome)
    ended.add_done_callback(_heed)
    # An executor's thread would keep alive a process that was told to stop.
    threading.Thread(target=run, daemon=True).start()
    return ended


def _heed(task: asyncio.Future[Any]) -> None:
    """Or asyncio logs the failure of a task whose waiters have all given up."""
    if not task.cancelled():
        task.exception()


def _decoded(service: str, response: Response, kind: type[T]) -> T:
    """The body of a good answer. An empty one decodes as null."""
    try:
        return msgspec.json.decode(response.content or b"null", type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        asked = _asked(response)
        raise CloudError(f"{service}'s answer to {asked} cannot be read: {error}") from error


def _wait_after(error: Exception, repeatable: bool) -> float | None:
    """The least pause before another try, or None if there must be none."""
    if isinstance(error, exceptions.HttpError) and error.response is not None:
        status, asked = error.response.status_code, error.response.headers.get("Retry-After", "")
        if status == HTTPStatus.TOO_MANY_REQUESTS or (status >= 500 and repeatable):
            return min(float(asked), _LONGEST_RETRY_AFTER) if asked.isdecimal() else 0.0
    never_sent = "Failed to establish a new connection" in str(error)
    broke_off = isinstance(error, exceptions.ConnectFailure | exceptions.UnknownConnectionError)
    return 0.0 if broke_off and (repeatable or never_sent) else None


def _failure(service: str, url: str, error: Exception) -> CloudError:
    if isinstance(error, exceptions.HttpError) and error.response is not None:
        status, (detail, code) = error.response.status_code, _explanation(error.response)
        message = f"{service} answered {_asked(error.response)} with {status}: {detail}"
        if 400 <= status < 500:
            return CloudRefused(message, status, code)
        if status == HTTPStatus.INTERNAL_SERVER_ERROR:
            return CloudFailed(message, code)
        return Redirected(message) if status < 400 else CloudError(message, code)
    cause: BaseException = error
    while cause.__context__:
        cause = cause.__context__
    # The text of a ValueError may quote a header, and so a token.
    words = str(cause) if isinstance(cause, exceptions.ClientException) else type(cause).__name__
    if isinstance(cause, OSError) and cause.strerror:
        words = cause.strerror
    return CloudError(f"no answer from {service} at {url}: {words}")


def _asked(response: Response) -> str:
    return f"{response.request.method} {response.request.path_url.partition('?')[0]}"


def _explanation(response: Response) -> tuple[str, str | None]:
    """Each service wraps its message differently, but always one level down."""
    try:
        inner: Any = next(iter(response.json().values()))
        inner = inner[0] if isinstance(inner, list) else inner
        text = inner.get("detail") or inner["message"]
        return " ".join(text.split())[:500], inner.get("code") or inner.get("type")
    except (ValueError, LookupError, AttributeError, StopIteration, RecursionError):
        return response.reason, None
