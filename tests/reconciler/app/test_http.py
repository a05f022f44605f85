"""HTTP on the wire. Oversized heads, TLS and signals are tested in `test_server.py`."""

import asyncio
import contextlib
import re
import urllib.parse

import httpx
import pytest

from moorage_reconciler.api.asgi import BODY_ARRIVED, CALLER_CLOSED
from moorage_reconciler.app import connection as http_connection
from moorage_reconciler.app import http, listening

pytestmark = pytest.mark.anyio

HEAD = b"PUT / HTTP/1.1\r\nContent-Length: 2\r\n\r\n"
UPGRADE = b"PUT /h2 HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n"


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@contextlib.asynccontextmanager
async def connected(application):
    with listening.bind("127.0.0.1:0") as listener:
        async with http.serving(application, listener, None), asyncio.timeout(30):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            with contextlib.closing(writer):
                yield reader, writer


async def echo(scope, receive, send):
    """Its path and its body. The path says how."""
    path, pieces, more = scope["path"], [scope["path"].encode()], scope["path"] != "/unread"
    while more:
        message = await receive()
        pieces.append(message["body"])
        more = message["more_body"]
    await asyncio.sleep(0.1 * (path == "/slow"))
    headers = [] if path == "/streamed" else [(b"content-length", b"%d" % len(b"".join(pieces)))]
    headers.append((b"x-query", urllib.parse.unquote_to_bytes(scope["query_string"])))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for piece in pieces:
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        assert path != "/broken"
    await send({"type": "http.response.body"})


@contextlib.asynccontextmanager
async def connection(pause=0.0):
    """To an application that notes, for each request, whether its body was said to be there."""
    arrived = asyncio.Queue()

    async def application(scope, receive, send):
        arrived.put_nowait(BODY_ARRIVED in scope)
        while (await receive()).get("more_body"):
            pass
        await asyncio.sleep(pause)
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    async with connected(application) as (reader, writer):
        yield reader, writer, arrived


async def answer(reader):
    return await reader.readuntil(b"\r\n\r\n")


@pytest.mark.parametrize("earlier_requests", [0, 1])
async def test_a_head_that_never_ends_loses_its_connection(monkeypatch, earlier_requests):
    async with connection() as (reader, writer, _):
        for _ in range(earlier_requests):
            writer.write(HEAD + b"{}")
            await answer(reader)
        monkeypatch.setattr(http_connection, "HEAD_SECONDS", 0.05)
        writer.write(HEAD[:20])
        assert await reader.read() == b""


async def test_a_slow_answer_is_not_held_to_the_deadline_of_a_head(monkeypatch):
    async with connection(pause=0.5) as (reader, writer, _):
        monkeypatch.setattr(http_connection, "HEAD_SECONDS", 0.4)
        writer.write(HEAD + b"{}")
        assert (await answer(reader)).startswith(b"HTTP/1.1 204")


async def test_only_a_whole_body_is_said_to_have_arrived():
    async with connection() as (reader, writer, arrived):
        writer.write(HEAD + b"{}")
        assert await arrived.get()
        await answer(reader)
        writer.write(HEAD + b"{")
        assert not await arrived.get()
        writer.write(b"}")
        assert (await answer(reader)).startswith(b"HTTP/1.1 204")


async def test_heads_are_counted_one_by_one_on_a_connection_that_is_kept():
    large = b"GET / HTTP/1.1\r\nX-Long: " + b"x" * (http_connection.LONGEST_HEAD // 2)
    async with connection() as (reader, writer, _):
        for _ in range(4):
            writer.write(large)
            await asyncio.sleep(0.01)
            writer.write(b"\r\n\r\n")
            assert (await answer(reader)).startswith(b"HTTP/1.1 204")


async def test_trailers_are_held_to_the_limit_of_a_head():
    async with connection() as (reader, writer, arrived):
        writer.write(b"PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n")
        await arrived.get()
        writer.write(b"X-More: x\r\n" * http_connection.LONGEST_HEAD + b"\r\n")
        assert (await answer(reader)).startswith(b"HTTP/1.1 431")


async def test_an_idle_connection_is_closed_only_once_it_has_been_idle_for_long(monkeypatch):
    monkeypatch.setattr(http_connection, "IDLE_SECONDS", 1.0)
    async with connection(pause=0.3) as (reader, writer, _):
        for _ in range(5):
            writer.write(HEAD + b"{}")
            await answer(reader)
        assert await reader.read() == b""


@pytest.mark.parametrize("path", ["/caf%C3%A9", "/streamed"])
@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("size", [0, 5, 3_000_000])
async def test_a_body_of_any_size_and_framing_goes_both_ways(path, chunked, size):
    body = bytes(range(5)) * (size // 5)

    async def pieces():
        yield body[:2]
        yield body[2:]

    with listening.bind("127.0.0.1:0") as listener:
        url = listening.local_url(listener) + path
        async with http.serving(echo, listener, None), httpx.AsyncClient(verify=False) as client:
            for _ in range(2):
                assert (await client.head(url, timeout=30)).content == b""
                got = await client.put(url, content=pieces() if chunked else body, timeout=30)
                assert got.content == urllib.parse.unquote_to_bytes(path) + body
                assert got.headers["date"].endswith(" GMT")


async def test_requests_that_are_sent_together_are_answered_in_order():
    async with connected(echo) as (reader, writer):
        writer.write(b"GET /slow HTTP/1.1\r\n\r\nPUT /b HTTP/1.1\r\nContent-Length: 2\r\n\r\n1")
        await reader.readuntil(b"/slow")
        writer.write(b"2GET /c HTTP/1.1\r\nConnection: close\r\n\r\nGET /d HTTP/1.1\r\n\r\n")
        assert re.findall(rb"\r\n\r\n(/[a-z0-9]+)", await reader.read()) == [b"/b12", b"/c"]


async def test_a_body_is_asked_for_only_if_it_is_wanted():
    head = b"PUT %s HTTP/1.1\r\nExpect: 100-Continue\r\nContent-Length: 2\r\n\r\n"
    async with connected(echo) as (reader, writer):
        writer.write(head % b"/read")
        assert await answer(reader) == b"HTTP/1.1 100 Continue\r\n\r\n"
        writer.write(b"{}" + head % b"/unread")
        assert b"100 Continue" not in await reader.readuntil(b"/unread")


async def test_a_body_that_nobody_reads_is_passed_over():
    async with connected(echo) as (reader, writer):
        writer.write(b"PUT /unread HTTP/1.1\r\nContent-Length: 3000000\r\n\r\n" + bytes(3_000_000))
        writer.write(b"GET /next HTTP/1.1\r\n\r\n")
        assert (await reader.readuntil(b"/next")).count(b"200 OK") == 2


@pytest.mark.parametrize(
    ("sent", "status", "ending"),
    [
        (b"GET /old HTTP/1.0\r\nConnection: keep-alive\r\n\r\n", b"200", b"/old"),
        (b"GET /h2 HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n", b"200", b"/h2"),
        (UPGRADE + b"Content-Length: 2\r\n\r\n{}GET /no HTTP/1.1\r\n\r\n", b"200", b"/h2{}"),
        (UPGRADE + b"Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n", b"200", b"/h2{}"),
        (b"DELETE /slow HTTP/1.1\r\n\r\nno request\r\n", b"200", b"/slow"),
        (b"PUT /broken HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}", b"200", b"/broken"),
        (b"GET /?a%0D%0ASet-Cookie:b HTTP/1.1\r\n\r\n", b"500", b"log.\n"),
        (HEAD[:-2] + b"Transfer-Encoding: chunked\r\n\r\n0\r\n\r\n", b"400", b"}"),
        (b"PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nno size\r\n", b"400", b"}"),
    ],
    ids=[
        *("HTTP 1.0", "upgrade", "upgrade with a body", "upgrade with chunks", "bad successor"),
        *("cut short", "line break", "two framings", "bad chunk"),
    ],
)
async def test_what_cannot_go_on_is_answered_and_then_closed(sent, status, ending):
    async with connected(echo) as (reader, writer):
        writer.write(sent)
        got = await reader.read()
        assert (got[9:12], got[-len(ending) :]) == (status, ending)


@pytest.mark.parametrize(
    ("sent", "bodies"),
    [
        (b"GET /slow HTTP/1.0\r\n\r\n", [b"/slow"]),
        (b"PUT /slow HTTP/1.1\r\nContent-Length: 2\r\n\r\n12", [b"/slow12"]),
        (b"GET /slow HTTP/1.1\r\n\r\n" * 3, [b"/slow"] * 3),
        (b"GET /slow HTTP/1.1\r\n\r\nGET /half", [b"/slow"]),
        (b"GET /slow HTTP/1.1\r\n\r\n" + HEAD + b"1", [b"/slow"]),
        (HEAD + b"1", []),
        (b"", []),
    ],
    ids=["HTTP 1.0", "a body", "three", "half a head", "half a successor", "half a body", "none"],
)
async def test_a_caller_that_closes_its_side_gets_an_answer_to_each_whole_request(sent, bodies):
    async with connected(echo) as (reader, writer):
        writer.write(sent)
        writer.write_eof()
        assert re.findall(rb"\r\n\r\n(/[a-z0-9]*)", await reader.read()) == bodies


async def test_a_caller_that_has_gone_ends_its_wait(monkeypatch):
    monkeypatch.setattr(http_connection, "HALF_CLOSED_SECONDS", 0.05)
    heard = asyncio.Queue()

    async def application(scope, receive, send):
        for _ in range(2):
            heard.put_nowait(((await receive())["type"], CALLER_CLOSED in scope))

    async with connected(application) as (_, writer):
        writer.write(b"GET / HTTP/1.1\r\n\r\n")
        assert await heard.get() == ("http.request", False)
        writer.close()
        assert await heard.get() == ("http.disconnect", True)


async def test_an_answer_that_has_begun_goes_on_after_its_caller_has_closed_its_side(monkeypatch):
    monkeypatch.setattr(http_connection, "HALF_CLOSED_SECONDS", 0.01)

    async def application(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"early", "more_body": True})
        await asyncio.sleep(0.1)
        await send({"type": "http.response.body", "body": b"late"})

    async with connected(application) as (reader, writer):
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        await reader.readuntil(b"early")
        writer.write_eof()
        assert await reader.read() == b"late"


async def test_http_1_0_gets_neither_chunks_nor_an_interim_answer():
    async with connected(echo) as (reader, writer):
        writer.write(b"PUT /streamed HTTP/1.0\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n")
        await asyncio.sleep(0.02)
        writer.write(b"{}")
        head = await answer(reader)
        assert head.startswith(b"HTTP/1.1 200") and b"transfer-encoding" not in head
        assert await reader.read() == b"/streamed{}"


async def test_an_answer_without_a_length_that_breaks_off_is_an_error_to_http_1_0():
    async def application(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"a part", "more_body": True})

    async with connected(application) as (reader, writer):
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        with pytest.raises(ConnectionResetError):
            await reader.read()


async def test_a_caller_that_does_not_read_holds_up_its_answer_until_it_leaves():
    sent, heard = [], asyncio.Queue()

    async def application(scope, receive, send):
        await receive()
        await send({"type": "http.response.start", "status": 200})
        for _ in range(100):
            await send({"type": "http.response.body", "body": bytes(1 << 20), "more_body": True})
            sent.append(None)
        heard.put_nowait((await receive())["type"])

    async with connected(application) as (reader, writer):
        writer.write(b"GET / HTTP/1.1\r\n\r\n")
        await answer(reader)
        await asyncio.sleep(0.1)
        assert len(sent) < 50
        writer.transport.abort()
        assert await heard.get() == "http.disconnect"


async def test_a_stop_lets_an_answer_finish_and_closes_idle_connections():
    with listening.bind("127.0.0.1:0") as listener:
        async with http.serving(echo, listener, None):
            pairs = [await asyncio.open_connection(*listener.getsockname()) for _ in range(2)]
            for reader, writer in pairs:
                writer.write(b"GET /first HTTP/1.1\r\n\r\n")
                await reader.readuntil(b"/first")
            writer.write(b"PUT /slow HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n")
            await answer(reader)
            writer.write(b"!")
    idle, busy = [await reader.read() for reader, _ in pairs]
    assert (idle, busy.endswith(b"connection: close\r\n\r\n/slow!")) == (b"", True)
    for _, writer in pairs:
        writer.close()
