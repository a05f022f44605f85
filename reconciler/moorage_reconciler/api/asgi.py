"""What both APIs need of a raw request."""

import asyncio

from starlette.types import Receive

from moorage_reconciler.model.errors import Invalid, TooLarge
from moorage_reconciler.services.auth import Headers

BODY_SECONDS = 30.0


async def read_body(receive: Receive, headers: Headers, limit: int) -> bytes:
    declared = headers.get(b"content-length", b"")
    chunks: list[bytes] = []
    size = 0
    too_large = declared.isdigit() and int(declared[:20]) > limit
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while not too_large:
                message = await receive()
                if message["type"] != "http.request":
                    raise Invalid("the connection closed before the body ended")
                chunks.append(message.get("body", b""))
                size += len(chunks[-1])
                too_large = size > limit
                if not (too_large or message.get("more_body")):
                    return b"".join(chunks)
    except TimeoutError:
        raise Invalid(f"the body did not arrive within {BODY_SECONDS:g} seconds") from None
    raise TooLarge(f"the body is larger than the limit of {limit} bytes")
