"""Passing one request to the active reconciler, and its answer back."""

import asyncio
import contextlib
from dataclasses import dataclass

import msgspec
from starlette.types import Message, Receive, Scope, Send

from moorage_common.wire.builds import BUILDS_PATH
from moorage_reconciler.api.asgi import read_body
from moorage_reconciler.app.exchange import as_chunk
from moorage_reconciler.app.front.connection import Broken, PeerConnection
from moorage_reconciler.app.front.peer import MISDIRECTED, Peer, Untouched

LONGEST_HELD_BODY = 64 * 1024

_LENGTH, _ENCODING = b"content-length", b"transfer-encoding"
_OF_ONE_HOP = frozenset(
    [_LENGTH, _ENCODING, b"connection", b"expect", b"keep-alive", b"te", b"trailer", b"upgrade"]
)


class OutcomeUnknown(Exception):
    """The request may have been carried out, so it must not be sent again."""


class AnswerCutShort(Exception):
    """Its beginning has been sent, so the caller can only be hung up on."""


@dataclass(slots=True, eq=False)
class HeldRequest:
    """A short body is held, and sent with the head.

    A long one stays with the caller until the active reconciler asks for it, by `100 Continue`.
    So the token and the limits are checked there first, and it can still go elsewhere until then.
    """

    scope: Scope
    receive: Receive
    body: bytes | None
    length: int | None
    """As declared."""
    consumed: bool = False
    connection: PeerConnection | None = None
    """While it waits for the answer to begin."""

    @classmethod
    async def read(cls, scope: Scope, receive: Receive) -> "HeldRequest":
        headers = dict(scope["headers"])
        length = int(headers[_LENGTH]) if _LENGTH in headers else None
        if _ENCODING in headers or (length or 0) > LONGEST_HELD_BODY:
            return cls(scope, receive, None, length)
        return cls(scope, receive, await read_body(scope, receive, headers, length or 0), length)

    @property
    def only_reads(self) -> bool:
        return self.scope["method"] in ("GET", "HEAD") or self._wait_for_orders() is not None

    def stop_waiting(self) -> None:
        """Have an agent's wait for orders asked again, to be answered at once."""
        if (asked := self._wait_for_orders()) and asked.get("wait"):
            self.body = msgspec.json.encode(asked | {"wait": 0})
            if self.connection:
                self.connection.transport.abort()

    def _wait_for_orders(self) -> dict[str, object] | None:
        """The body, if this is a long poll that brings no progress."""
        if self.scope["path"] == BUILDS_PATH and self.body:
            with contextlib.suppress(ValueError, RecursionError):
                asked = msgspec.json.decode(self.body, type=dict[str, object])
                return None if asked.get("progress") else asked
        return None

    async def receive_again(self) -> Message:
        """For this reconciler's own application, if it has become the active one meanwhile."""
        if self.body is None or self.consumed:
            return await self.receive()
        self.consumed = True
        return {"type": "http.request", "body": self.body}

    async def is_abandoned(self) -> bool:
        """Whether the caller has hung up."""
        if self.body is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0):
                    return bool((await self.receive())["type"] == "http.disconnect")
        return False

    def head_and_held_body(self, peer: Peer) -> bytes:
        scope = self.scope
        query = b"?" + scope["query_string"] if scope["query_string"] else b""
        lines = [b"%s %s%s HTTP/1.1\r\n" % (scope["method"].encode(), scope["raw_path"], query)]
        lines.append(peer.header)
        if scope["scheme"] == "https" and not peer.address.certificate:
            lines.append(b"x-forwarded-proto: https\r\n")
        lines += [b"%s: %s\r\n" % each for each in scope["headers"] if each[0] not in _OF_ONE_HOP]
        if self.body is None:
            chunked = b"transfer-encoding: chunked\r\n"
            lines.append(b"content-length: %d\r\n" % self.length if self.length else chunked)
            lines.append(b"expect: 100-continue\r\n\r\n")
        elif self.length is None:
            lines.append(b"\r\n")
        else:
            lines.append(b"content-length: %d\r\n\r\n%s" % (len(self.body), self.body))
        return b"".join(lines)


async def forward(request: HeldRequest, peer: Peer, send: Send) -> None:
    """Raises Untouched if it may be tried again, as a read that got no answer may."""
    connection = await peer.borrow()
    connection.ask(request.head_and_held_body(peer))
    streaming = asyncio.create_task(_stream(request, connection)) if request.body is None else None
    try:
        piece = await _first_piece(request, connection)
        if connection.status == MISDIRECTED:
            raise Untouched(piece[:200].decode(errors="replace"))
        start = {"status": connection.status, "headers": connection.headers}
        more = not connection.complete
        await send({"type": "http.response.start", **start})
        while more:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            if await request.is_abandoned():  # It may be an image, with gigabytes to go.
                return
            piece = await connection.next_piece()
            more = not connection.complete
        await send({"type": "http.response.body", "body": piece})
    except Broken:
        raise AnswerCutShort from None
    finally:
        sent_whole = streaming is None or (not streaming.cancel() and streaming.result())
        peer.give_back(connection, sent_whole=sent_whole)


async def _first_piece(request: HeldRequest, connection: PeerConnection) -> bytes:
    request.connection = connection
    try:
        return await connection.next_piece()
    except Broken:
        if request.only_reads and not request.consumed:
            raise Untouched("the connection broke") from None
        raise OutcomeUnknown from None
    finally:
        request.connection = None


async def _stream(request: HeldRequest, connection: PeerConnection) -> bool:
    """Whether all of the body was sent."""
    transport, sent, more = connection.transport, 0, True
    while more:
        await connection.may_send.wait()
        request.consumed = True
        message = await request.receive()
        if message["type"] != "http.request" or transport.is_closing():
            break
        piece, more = message.get("body", b""), message.get("more_body", False)
        sent += len(piece)
        transport.write(piece if request.length else as_chunk(piece, more))
    if more or sent < (request.length or 0):
        transport.abort()
        return False
    return True
