"""What both APIs share: reading a raw request, and the HTTP form of a refusal."""

import asyncio

from starlette.types import Receive, Scope

from moorage_reconciler.access.auth import Headers
from moorage_reconciler.model import errors

BODY_SECONDS = 30.0
BODY_ARRIVED = "moorage.body_arrived"
"""In a scope, the server's word that the whole body is here. Reading it then needs no timer."""
CALLER_CLOSED = "moorage.caller_closed"
"""In a scope, word that the caller has closed its side. It may have gone, or may still listen."""

_STATUSES: dict[type[errors.Refused], int] = {
    errors.Unauthenticated: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.TooLarge: 413,
    errors.Throttled: 429,
    errors.Unavailable: 503,
}


def refusal_status(error: errors.Refused) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 400)


def refusal_headers(error: errors.Refused) -> dict[str, str]:
    headers = {"retry-after": str(error.retry_after)} if error.retry_after else {}
    if isinstance(error, errors.Unauthenticated):
        headers["www-authenticate"] = error.challenge
    return headers


def refuse_other_sites(headers: Headers) -> None:
    """Behind a proxy that adds a token, any site's form could otherwise act as the operator.

    A browser sends JSON to another origin only with that origin's leave.
    """
    if site := headers.get(b"sec-fetch-site"):
        is_foreign = site in (b"cross-site", b"same-site")
    elif origin := headers.get(b"origin"):  # Over plain HTTP, a browser says only this.
        is_foreign = origin.partition(b"://")[2] != headers.get(b"host")
    else:
        return
    if is_foreign and not headers.get(b"content-type", b"").lower().startswith(b"application/json"):
        raise errors.Forbidden("a page from another origin may not change anything here")


async def read_body(scope: Scope, receive: Receive, headers: Headers, limit: int) -> bytes:
    declared = headers.get(b"content-length", b"")
    if declared.isdigit() and int(declared[:20]) > limit:
        raise _too_large(limit)
    if BODY_ARRIVED in scope:
        return await _receive_all(receive, limit)
    try:
        async with asyncio.timeout(BODY_SECONDS):
            return await _receive_all(receive, limit)
    except TimeoutError:
        raise errors.Invalid(f"the body did not arrive within {BODY_SECONDS:g} seconds") from None


async def _receive_all(receive: Receive, limit: int) -> bytes:
    chunks: list[bytes] = []
    size = 0
    while (message := await receive())["type"] == "http.request":
        chunks.append(chunk := message.get("body", b""))
        if (size := size + len(chunk)) > limit:
            raise _too_large(limit)
        if not message.get("more_body"):
            return b"".join(chunks)
    raise errors.Invalid("the connection closed before the body ended")


def _too_large(limit: int) -> errors.TooLarge:
    return errors.TooLarge(f"the body is larger than the limit of {limit} bytes")
