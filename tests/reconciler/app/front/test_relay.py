"""What a standby sends again, and what it never does, against a scripted active reconciler."""

import asyncio
import contextlib
import json
import random
import re
import ssl
from types import SimpleNamespace

import pytest
import trustme
from msgspec.structs import replace

from moorage_reconciler.api.asgi import CALLER_CLOSED
from moorage_reconciler.app import listening
from moorage_reconciler.app.front import relay as relaying
from moorage_reconciler.app.front.address import own_address
from moorage_reconciler.app.front.forwarding import AnswerCutShort, HeldRequest
from moorage_reconciler.app.front.relay import Relay
from moorage_reconciler.model.errors import Unavailable

pytestmark = pytest.mark.anyio

DONE = b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\ndone"
MISDIRECTED = b"HTTP/1.1 421 No\r\ncontent-length: 3\r\n\r\nwhy"
HANG_UP, HANG = b"", None


class Active:
    """Passes checks, and gives each other request the next of its answers."""

    def __init__(self, answers):
        self.answers, self.requests = list(answers), []

    async def serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                if head.startswith(b"GET /readyz"):
                    proof = re.search(rb"moorage-forwarded-to: \w+\r\n", head)[0]
                    writer.write(DONE.replace(b"\r\n", b"\r\n" + proof, 1))
                    continue
                length = re.search(rb"content-length: (\d+)", head)
                self.requests.append(await reader.readexactly(int(length[1]) if length else 0))
                if (answer := self.answers.pop(0)) is not HANG:
                    writer.write(answer)
                    if answer not in (DONE, MISDIRECTED):
                        return


@pytest.fixture
async def standby():
    own = SimpleNamespace(is_active=False, is_leaving=False, active_address=None)
    own.relay = Relay(own, lambda: False)
    async with contextlib.AsyncExitStack() as stack:

        async def hears_of(*answers, tls=None, **told):
            active, listener = Active(answers), listening.bind("127.0.0.1:0")
            stack.callback((await asyncio.start_server(active.serve, sock=listener, ssl=tls)).close)
            told = {"process": f"p{id(active)}", **told}
            own.active_address = replace(own_address(None, listener, tls), **told).encode()
            return active

        own.hears_of = hears_of
        await stack.enter_async_context(own.relay.running())
        yield own


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def reaching(standby, *answers, **options):
    active = await standby.hears_of(*answers, **options)
    await eventually(lambda: not standby.relay.cut_off)
    await asyncio.sleep(0.1)
    return active


async def ask(standby, method, path="/allocations", body=b"", then=None, closed=False):
    """The body of the answer. `then` is a future for what the caller does after its request."""
    headers = [(b"content-length", b"%d" % len(body))] if body else []
    scope = {"method": method, "path": path, "raw_path": path.encode(), "headers": headers}
    scope |= {"query_string": b"", "scheme": "http"} | ({CALLER_CLOSED: True} if closed else {})
    messages, sent = then or asyncio.Queue(), []
    messages.put_nowait({"type": "http.request", "body": body})

    async def send(message):
        sent.append(message.get("body", b""))
        await asyncio.sleep(0.005)  # A caller that is slower than the active reconciler.

    passed = await standby.relay.pass_on(await HeldRequest.read(scope, messages.get), send)
    return b"".join(sent) if passed else "answered here"


async def test_a_write_that_got_no_answer_is_not_repeated(standby):
    active = await reaching(standby, HANG_UP, DONE)
    with pytest.raises(Unavailable, match="may have made this write") as refusal:
        await ask(standby, "PUT", body=b"claim")
    assert (active.requests, refusal.value.body.code) == ([b"claim"], "UNAVAILABLE")


@pytest.mark.parametrize(("method", "first"), [("GET", HANG_UP), ("PUT", MISDIRECTED)])
async def test_a_read_is_repeated_and_so_is_a_write_that_was_not_touched(standby, method, first):
    active = await reaching(standby, first, DONE)
    assert await ask(standby, method, body=b"x") == b"done"
    assert active.requests == [b"x", b"x"]


async def test_an_answer_that_breaks_off_is_not_passed_off_as_whole(standby):
    active = await reaching(standby, DONE[:-1], DONE)
    with pytest.raises(AnswerCutShort):
        await ask(standby, "GET")
    assert len(active.requests) == 1


async def test_a_long_answer_passes_whole_unless_its_caller_leaves(standby):
    image = random.Random(1).randbytes(8 << 20)
    answer = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(image), image)
    await reaching(standby, answer, answer)
    assert await ask(standby, "GET") == image
    leaving = asyncio.Queue()
    asyncio.get_running_loop().call_soon(leaving.put_nowait, {"type": "http.disconnect"})
    assert 0 < len(await ask(standby, "GET", then=leaving)) < len(image)


async def test_requests_at_a_frozen_reconciler_end_when_another_takes_over(standby):
    frozen = await reaching(standby, HANG, HANG)
    read, write = (asyncio.create_task(ask(standby, each)) for each in ("GET", "DELETE"))
    await eventually(lambda: len(frozen.requests) == 2)
    successor = await standby.hears_of(DONE)
    assert await read == b"done"
    with pytest.raises(Unavailable, match="may have made this write"):
        await write
    assert len(successor.requests) == 1


async def test_a_write_waits_out_a_failover_unless_its_caller_has_left(standby):
    await reaching(standby)
    standby.active_address, leaving = None, asyncio.Queue()
    await asyncio.sleep(0.1)
    patient = asyncio.create_task(ask(standby, "PUT", body=b"patient"))
    gone = asyncio.create_task(ask(standby, "PUT", body=b"gone", then=leaving))
    await asyncio.sleep(0.1)
    leaving.put_nowait({"type": "http.disconnect"})
    successor = await standby.hears_of(DONE, DONE)
    assert (await patient, await gone, successor.requests) == (b"done", b"", [b"patient"])


async def test_only_a_read_waits_out_a_failover_once_its_caller_has_closed_its_side(standby):
    await reaching(standby)
    standby.active_address = None
    await asyncio.sleep(0.1)
    read = asyncio.create_task(ask(standby, "GET", body=b"read", closed=True))
    write = asyncio.create_task(ask(standby, "PUT", body=b"write", closed=True))
    await asyncio.sleep(0.1)
    successor = await standby.hears_of(DONE, DONE)
    with pytest.raises(Unavailable, match="this write was not made"):
        await write
    assert (await read, successor.requests) == (b"done", [b"read"])


async def test_a_waiting_request_stays_here_when_this_one_takes_over(standby):
    await reaching(standby)
    standby.active_address = None
    await asyncio.sleep(0.1)
    waiting = asyncio.create_task(ask(standby, "PUT", body=b"x"))
    await asyncio.sleep(0.1)
    standby.is_active = True
    assert await waiting == "answered here"


async def test_the_wait_ends_with_word_that_nothing_was_done(standby, monkeypatch):
    await reaching(standby)
    monkeypatch.setattr(relaying, "PATIENCE_SECONDS", 0.2)
    standby.active_address = None
    await asyncio.sleep(0.1)
    with pytest.raises(Unavailable) as refusal:
        await ask(standby, "PUT", body=b"x")
    assert refusal.value.body.code == "STANDBY"


async def test_a_stop_has_waits_for_orders_answered_and_leaves_progress_alone(standby):
    active = await reaching(standby, HANG, HANG, DONE)
    bodies = [b'{"wait": 50}', b'{"wait": 50, "progress": [{}]}']
    poll, progress = (
        asyncio.create_task(ask(standby, "POST", "/v1/sync/builds", each)) for each in bodies
    )
    await eventually(lambda: len(active.requests) == 2)
    standby.relay.end_waits()
    assert await poll == b"done" and not progress.done()
    assert list(map(json.loads, active.requests[2:])) == [{"wait": 0}]
    progress.cancel()


async def test_only_the_certificate_in_the_lease_is_trusted(standby):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("some.other.name").configure_cert(tls)
    other = await standby.hears_of(DONE, tls=tls, certificate="0" * 64)
    await eventually(lambda: "another certificate" in standby.relay.cut_off)
    with pytest.raises(Unavailable, match="another certificate"):
        await ask(standby, "PUT", body=b"secret")
    assert other.requests == []
    await reaching(standby, DONE, tls=tls)
    assert await ask(standby, "PUT", body=b"secret") == b"done"
