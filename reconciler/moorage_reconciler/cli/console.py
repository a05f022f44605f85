"""What `moorage instance console` does."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from moorage_common.client import Client
from moorage_common.console import ANSWER_SECONDS, ConsoleLink, StreamTail
from moorage_common.errors import ApiError, MoorageError
from moorage_common.printing import printable
from moorage_common.wire import console as wire
from moorage_reconciler.cli.output.text import print_json, warn
from moorage_reconciler.cli.terminal import Terminal

T = TypeVar("T")


def print_log(client: Client, path: str, lines: int | None, json: bool, patience: float) -> None:
    ask = functools.partial(client.call, "GET", f"{path}/console-log", wire.ConsoleText)
    log = _once_it_runs(lambda: ask(params={"lines": lines}), patience)
    if json:
        print_json(log)
    elif log.text:
        for line in log.text.removesuffix("\n").split("\n"):
            print("\t".join(map(printable, line.strip("\r").split("\t"))))


def join_console(
    client: Client, path: str, force: bool, json: bool, patience: float, timeout: float | None
) -> None:
    path += "/console"
    ask = functools.partial(client.call, "POST", path, wire.ConsoleView)
    view = _once_it_runs(lambda: ask(body=wire.NewConsole(force)), patience)
    # By ID from here on, since a name can change or come to mean two.
    path = f"{path.rsplit('/', 2)[0]}/{view.instance}/console/{view.id}"
    post = functools.partial(client.call, "POST", path, wire.ConsoleAnswer, timeout=ANSWER_SECONDS)
    kept = StreamTail(wire.MOST_OUTPUT)
    show = (lambda data: kept.put(kept.end, data)) if json else _write
    terminal = Terminal(ConsoleLink(lambda exchange: post(body=exchange)), show)
    if os.isatty(0):
        warn("Connected. Press Enter for a prompt, and Ctrl-] to leave.")
    try:
        end = terminal.run(timeout)
    except MoorageError as error:
        raise MoorageError(f"the console has ended: {error}") from error
    finally:
        if os.isatty(0):
            warn("")
        with contextlib.suppress(MoorageError):  # It would end by itself.
            client.call("DELETE", path, type(None), timeout=2)
    if json:
        truncated = bool(kept.start or terminal.lost)
        print_json(wire.ConsoleText(kept.data.decode(errors="replace"), truncated))
    if terminal.lost:
        warn(f"{terminal.lost} bytes of output came too fast, and were dropped.")
    if end.failed:
        raise MoorageError(printable(f"the console has ended. {end.reason} {end.detail}".strip()))
    if end.reason:
        warn(end.reason)


def _write(data: bytes) -> None:
    """Unbuffered: a thread that held the buffer's lock at exit would abort the program."""
    while data:
        data = data[os.write(sys.stdout.fileno(), data) :]


def _once_it_runs(call: Callable[[], T], patience: float) -> T:
    deadline = time.monotonic() + patience
    while True:
        try:
            return call()
        except ApiError as error:
            failed = (error.body.details or {}).get("status") == "ERROR"
            if error.body.code != "INVALID_STATE" or failed or time.monotonic() > deadline:
                raise
            time.sleep(0.5)
