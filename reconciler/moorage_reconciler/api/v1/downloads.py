"""An answer that is a file of any size."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import structlog
from starlette.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from moorage_common.errors import MoorageError
from moorage_reconciler.instances.sources import Content

MEDIA_TYPE = "application/octet-stream"
UNREAD_SECONDS = 120.0

log = structlog.get_logger()


class Download(StreamingResponse):
    """A source that breaks off ends the connection, so the client never takes a part for all."""

    def __init__(self, content: Content, stack: contextlib.AsyncExitStack) -> None:
        size = {} if content.size is None else {"Content-Length": str(content.size)}
        super().__init__(_chunks(content), 200, {"Cache-Control": "no-store"} | size, MEDIA_TYPE)
        self._stack = stack

    @classmethod
    async def of(cls, opening: contextlib.AbstractAsyncContextManager[Content]) -> "Download":
        stack = contextlib.AsyncExitStack()
        return cls(await stack.enter_async_context(opening), stack)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(UNREAD_SECONDS):
                await send(message)

        async with self._stack:
            try:
                await super().__call__(scope, receive, send_in_time)
            except (MoorageError, TimeoutError) as error:
                log.warning("a download broke off", cause=str(error) or "the host reads no more")


async def _chunks(content: Content) -> AsyncIterator[bytes]:
    while chunk := await content.read():
        yield chunk
