"""A typed client for the reconciler's HTTP API."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from moorage_common.errors import ApiError, ConfigError, MoorageError, Unreachable
from moorage_common.local import ADMIN_TOKEN_FILE, find_endpoint
from moorage_common.printing import printable
from moorage_common.trust import CA_FILE, checked_urls, tls_context, without_login
from moorage_common.wire.base import STANDBY, ErrorBody

T = TypeVar("T")
Params = Mapping[str, str | int | float | bool | None]

CONNECT_SECONDS = 5.0
_LONGEST_QUOTE = 300
_KEEPALIVE_SECONDS = 100.0  # Above an agent's default interval, below the server's patience.
_NO_TOKEN_YET = (
    f"the reconciler here has no {ADMIN_TOKEN_FILE}, which a standby writes only when it becomes "
    "active. On the active one, run `moorage token create NAME --policy admin`, and set "
    "MOORAGE_TOKEN here to what it prints"
)


def segment(text: str) -> str:
    """A user's text as one segment of a path."""
    return quote(text, safe="").replace(".", "%2E")


class Client:
    """Raises `Unreachable` when there is no answer, and `ApiError` when it is a refusal.

    `url` may list several reconcilers, with commas between them. The client stays with the one that
    answered last, and asks the next only when it is certain that nothing has been done twice.
    """

    def __init__(
        self, url: str | None = None, token: str | Callable[[], str | None] | None = None
    ) -> None:
        endpoint = find_endpoint(url, None if callable(token) else token)
        self._token = token if callable(token) else lambda: endpoint.token
        self._lacks_local_token = endpoint.is_local and not (token or endpoint.token)
        self._urls = checked_urls(endpoint.url)
        self._current = self._urls[0]
        tls = any(each.startswith("https:") for each in self._urls)
        self._http = httpx.Client(
            headers={"Accept": "application/json", "Content-Type": "application/json"},
            verify=tls_context(endpoint.certificate) if tls else False,
            trust_env=False,
            limits=httpx.Limits(keepalive_expiry=_KEEPALIVE_SECONDS),
        )

    @property
    def url(self) -> str:
        """Of the reconciler that is being asked, for messages."""
        return without_login(self._current)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def call(
        self,
        method: str,
        path: str,
        answer: type[T],
        *,
        body: object = None,
        params: Params | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = 60.0,
    ) -> T:
        """Send a request and decode its answer. An empty answer decodes as null."""
        response = self._send(
            method,
            path,
            content=None if body is None else msgspec.json.encode(body),
            params={k: v for k, v in (params or {}).items() if v is not None} or None,
            headers={**self._authorization(), **(headers or {})},
            timeout=httpx.Timeout(timeout, connect=CONNECT_SECONDS),
        )
        try:
            return msgspec.json.decode(response.content or b"null", type=answer)
        except msgspec.DecodeError as error:
            raise MoorageError(f"{self.url} does not answer like Moorage: {error}") from error

    @contextlib.contextmanager
    def download(self, path: str, params: Params, silence: float) -> Iterator[httpx.Response]:
        """An answer that has yet to be read. One that breaks off raises `Unreachable`."""
        timeout = httpx.Timeout(silence, connect=CONNECT_SECONDS)
        options = {"params": params, "headers": self._authorization(), "timeout": timeout}
        with contextlib.closing(self._send("GET", path, stream=True, **options)) as response:
            try:
                yield response
            except httpx.HTTPError as error:
                raise _unreachable(self.url, error) from error

    def _authorization(self) -> dict[str, str]:
        token = self._token()
        if token and not (token.isascii() and token.isprintable()):
            raise ConfigError("the token holds characters that no token has")
        return {"Authorization": f"Bearer {token}"} if token else {}

    def _send(self, method: str, path: str, stream: bool = False, **options: Any) -> httpx.Response:
        failures: list[MoorageError] = []
        for _ in self._urls:
            try:
                request = self._http.build_request(method, self._current + path, **options)
                if not (response := self._http.send(request, stream=stream)).is_success:
                    response.read()
            except httpx.HTTPError as error:
                failures.append(_unreachable(self.url, error))
                untouched = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            else:
                if response.is_success:
                    return response
                refusal = self._refusal(response)
                if refusal.status != httpx.codes.SERVICE_UNAVAILABLE:
                    raise refusal
                failures.append(refusal)
                untouched = refusal.body.code == STANDBY
            self._current = self._urls[(self._urls.index(self._current) + 1) % len(self._urls)]
            if not (untouched or method == "GET"):
                raise failures[-1]
        refusals = [each for each in failures if isinstance(each, ApiError)]
        raise refusals[0] if refusals else Unreachable("; ".join(map(str, failures)))

    def _refusal(self, response: httpx.Response) -> ApiError:
        try:
            body = msgspec.json.decode(response.content, type=ErrorBody)
        except msgspec.DecodeError:
            status = f"{response.status_code} {response.reason_phrase}"
            if response.headers.get("Content-Type", "").startswith("text/plain"):
                status += f": {printable(response.text.strip()[:_LONGEST_QUOTE])}"
            body = ErrorBody("UNEXPECTED_ANSWER", f"{self.url} answered {status}")
        if response.status_code == httpx.codes.UNAUTHORIZED and self._lacks_local_token:
            body = msgspec.structs.replace(body, message=_NO_TOKEN_YET)
        delay = response.headers.get("Retry-After", "")
        return ApiError(response.status_code, body, float(delay) if delay.isdecimal() else None)


def _unreachable(url: str, error: httpx.HTTPError) -> Unreachable:
    cause = str(error) or type(error).__name__
    if "CERTIFICATE_VERIFY_FAILED" in cause:
        cause += f"; a private CA is given with --ca-file or {CA_FILE}"
    return Unreachable(f"no answer from the reconciler at {url}: {cause}")
