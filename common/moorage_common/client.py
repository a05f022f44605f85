"""A typed client for the reconciler's HTTP API."""

from collections.abc import Mapping
from typing import Self, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from moorage_common.errors import ApiError, ConfigError, MoorageError, Unreachable
from moorage_common.local import find_endpoint
from moorage_common.wire.base import ErrorBody

T = TypeVar("T")
Params = Mapping[str, str | int | float | bool | None]

CONNECT_SECONDS = 5.0


def segment(text: str) -> str:
    """A user's text as one segment of a path."""
    return quote(text, safe="").replace(".", "%2E")


class Client:
    """Raises `Unreachable` when there is no answer, and `ApiError` when it is a refusal."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self.url, token = find_endpoint(url, token)
        headers = {"Accept": "application/json"}
        if token := (token or "").strip():
            if not (token.isascii() and token.isprintable()):
                raise ConfigError("the token holds characters that no token has")
            headers["Authorization"] = f"Bearer {token}"
        self._http = httpx.Client(base_url=_checked(self.url), headers=headers, trust_env=False)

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
        try:
            response = self._http.request(
                method,
                path,
                content=None if body is None else msgspec.json.encode(body),
                params={k: v for k, v in (params or {}).items() if v is not None} or None,
                headers={"Content-Type": "application/json", **(headers or {})},
                timeout=httpx.Timeout(timeout, connect=CONNECT_SECONDS),
            )
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
            raise Unreachable(f"no answer from the reconciler at {self.url}: {cause}") from error
        if not response.is_success:
            raise self._refusal(response)
        try:
            return msgspec.json.decode(response.content or b"null", type=answer)
        except msgspec.DecodeError as error:
            raise MoorageError(f"{self.url} does not answer like Moorage: {error}") from error

    def _refusal(self, response: httpx.Response) -> ApiError:
        try:
            body = msgspec.json.decode(response.content, type=ErrorBody)
        except msgspec.DecodeError:
            status = f"{response.status_code} {response.reason_phrase}"
            body = ErrorBody("UNEXPECTED_ANSWER", f"{self.url} answered {status}")
        delay = response.headers.get("Retry-After", "")
        return ApiError(response.status_code, body, float(delay) if delay.isdecimal() else None)


def _checked(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise ConfigError(f"{url!r} is not a URL: {error}") from error
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise ConfigError(f"{url!r} is not a URL: expected one like http://127.0.0.1:8778")
    return parsed
