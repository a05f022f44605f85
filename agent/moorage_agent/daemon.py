"""`moorage-agent run`: report now, and again whenever something happens or the timer ends."""

import contextlib
import random
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import structlog

from moorage_agent.discovery.udev import watch_devices
from moorage_agent.footprint import release_free_memory
from moorage_agent.gaps import Unreadable
from moorage_agent.identity import hold_host_id
from moorage_agent.scan import Scan, Scanner
from moorage_agent.settings import Settings
from moorage_agent.sync import Backoff, Reporter, asked_delay, explain, may_pass
from moorage_common.client import Client
from moorage_common.durations import parse_duration
from moorage_common.errors import MoorageError
from moorage_common.wire.sync import digest

log = structlog.get_logger()

_QUIET_SECONDS = 0.2
_LONGEST_DEBOUNCE_SECONDS = 1.0
_ONCE_RETRY_SECONDS = 5.0
_ONCE_LONGEST_WAIT_SECONDS = 60.0


class _Stop(BaseException):
    """Raised wherever the main thread is. Nothing that the agent does can be left half done."""


class Wakeup:
    """Turns a burst of events into one scan."""

    def __init__(self) -> None:
        self._event = threading.Event()

    def ring(self) -> None:
        self._event.set()

    def wait(self, seconds: float) -> None:
        """Return when the time is up, or when events have come and then paused."""
        if not self._event.wait(seconds):
            return
        latest = time.monotonic() + _LONGEST_DEBOUNCE_SECONDS
        while True:
            self._event.clear()
            left = latest - time.monotonic()
            if left <= 0 or not self._event.wait(min(_QUIET_SECONDS, left)):
                return


def run_once(settings: Settings, url: str | None, state_dir: Path) -> None:
    with Client(url) as client, hold_host_id(state_dir) as host_id, Scanner(settings) as scanner:
        reporter = Reporter(client, settings, host_id)
        backoff, started = Backoff(0.25, 2), time.monotonic()
        while True:
            try:
                _Narrator().applied(*reporter.report(scanner.scan))
                return
            except MoorageError as error:
                asked = asked_delay(error)
                delay = max(backoff.delay(), asked)
                patience = _ONCE_LONGEST_WAIT_SECONDS if asked else _ONCE_RETRY_SECONDS
                if not may_pass(error) or time.monotonic() + delay - started > patience:
                    raise MoorageError(explain(error)) from error
                time.sleep(delay)


def run_forever(settings: Settings, url: str | None, state_dir: Path) -> None:
    wakeup = Wakeup()
    with (
        _until_signalled(),
        hold_host_id(state_dir) as host_id,
        Scanner(settings, changed=wakeup.ring) as scanner,
        Client(url) as client,
    ):
        log.info("agent started", host=settings.name, host_id=host_id, url=client.url)
        try:
            watch_devices(wakeup.ring)
        except Unreadable as error:
            log.warning("hardware changes will wait for the timer", reason=str(error))
        interval = parse_duration(settings.config.interval)
        _keep_reporting(Reporter(client, settings, host_id), scanner, wakeup, interval)
    log.info("agent stopped")


def _keep_reporting(reporter: Reporter, scanner: Scanner, wakeup: Wakeup, interval: float) -> None:
    narrator = _Narrator()
    reconciler_away, refused, libvirt_away = Backoff(0.5, 30), Backoff(10, 120), Backoff(1, 30)
    while True:
        try:
            narrator.applied(*reporter.report(scanner.scan))
        except MoorageError as error:
            backoff = reconciler_away if may_pass(error) else refused
            delay = max(backoff.delay(), asked_delay(error))
            narrator.failed(error, delay)
            time.sleep(delay)  # Events do not cut this short, or a busy host would not back off.
            continue
        reconciler_away.reset()
        refused.reset()
        delay = interval * random.uniform(0.8, 1)
        if scanner.waiting_for_libvirt:
            delay = min(delay, libvirt_away.delay())
        else:
            libvirt_away.reset()
        release_free_memory()
        wakeup.wait(delay)


@contextlib.contextmanager
def _until_signalled() -> Iterator[None]:
    signals = (signal.SIGTERM, signal.SIGINT)

    def stop(*_: object) -> None:
        for number in signals:
            signal.signal(number, signal.SIG_IGN)
        raise _Stop

    with contextlib.suppress(_Stop):
        for number in signals:
            signal.signal(number, stop)
        yield


class _Narrator:
    """Logs what changed, so that a quiet host has a quiet log."""

    def __init__(self) -> None:
        self._digests: tuple[str, str] | None = None
        self._said: list[str] = []

    def applied(self, scan: Scan, problems: tuple[str, ...]) -> None:
        gaps = [
            f"{source} incomplete: {reason}"
            for source, reasons in scan.incomplete.items()
            for reason in reasons
        ]
        remarks = [*gaps, *scan.warnings, *scan.tree.notes, *problems]
        for remark in remarks:
            if remark not in self._said:
                log.warning(remark)
        digests = (digest(scan.tree), digest(scan.domains))
        if (digests, remarks) != (self._digests, self._said):
            providers, domains = len(scan.tree.providers), len(scan.domains.domains)
            log.info("scan applied", providers=providers, domains=domains)
        self._digests, self._said = digests, remarks

    def failed(self, error: MoorageError, delay: float) -> None:
        self._digests = None
        say = log.warning if may_pass(error) else log.error
        say(explain(error), retry_in=f"{delay:.1f}s")
