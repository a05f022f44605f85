"""An answer that is a file of any size."""

import contextlib
from collections.abc import AsyncIterator

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from moorage_reconciler.instances.sources import Content

MEDIA_TYPE = "application/octet-stream"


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
        async with self._stack:
            await super().__call__(scope, receive, send)


async def _chunks(content: Content) -> AsyncIterator[bytes]:
    while chunk := await content.read():
        yield chunk
